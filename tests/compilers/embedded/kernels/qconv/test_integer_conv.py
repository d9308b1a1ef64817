"""Convolutions of bytes: windows as the rows of a GEMM, the depthwise kernel, and pools."""

import functools
import re

import numpy as np
import pytest

from omep.compilers.embedded.ops.linalg.quantized import Quantized
from omep.compilers.embedded.pipeline import survey
from omep.compilers.embedded.target import Target
from omep.graph.links import Links
from omep.graph.onnx_io import from_model
from omep.native.cpu import named_cpu
from omep.options import parse_options
from omep.partition.placement import partition
from omep.planning.tuning import trial
from tests.compilers.embedded.doubles import vnni_double
from tests.compilers.embedded.emulation import compile_for
from tests.compilers.embedded.expressions import (
    Model,
    check,
    fed,
    number,
    op,
    printed,
)
from tests.support import integers, random

U8, S8 = np.uint8, np.int8


def images(dtype, channels):
    """Channels last, as between the layers of a network."""
    sizes = [(2, 7, 9), (1, 4, 70), (1, 3, 3)]
    pixels = fed(*(integers(dtype, *size, channels) for size in sizes))
    return op("Transpose", pixels, perm=[0, 3, 1, 2])


def sums(x_type, w_type, channels, filters, taps, zero=0, bits=7, **attributes):
    """With 7-bit weights no CPU's instructions saturate."""
    weights = integers(w_type, filters, channels // attributes.get("group", 1), *taps, bits=bits)
    # With even channels the zero point comes in the run, as after DynamicQuantizeLinear.
    x_zero = number(9, x_type) if channels % 2 else fed(number(9, x_type), number(100, x_type))
    zeros = x_zero, number(zero, w_type)
    return op("ConvInteger", images(x_type, channels), weights, *zeros, **attributes)


def depthwise(x_type, w_type, channels, taps, zero=0, **attributes):
    return sums(x_type, w_type, channels, channels, taps, zero, 8, group=channels, **attributes)


def every_kind_of_window():
    return [
        sums(U8, S8, 8, 40, (3, 3), pads=[1, 2, 0, 1]),
        sums(U8, S8, 16, 100, (1, 1), strides=[2, 3]),
        sums(S8, S8, 24, 7, (2, 3), dilations=[2, 3], pads=[1, 3, 2, 3]),
        sums(U8, U8, 12, 33, (3, 2), 77, strides=[1, 2], pads=[1] * 4),
        # These are gathered, in moves of each size.
        sums(U8, S8, 3, 20, (3, 7), strides=[2, 2], pads=[3] * 4),
        sums(S8, S8, 5, 20, (3, 2), pads=[1] * 4),
        sums(U8, S8, 1, 20, (3, 3)),
        # This is too long for that.
        sums(U8, S8, 115, 9, (3, 3)),
        depthwise(U8, S8, 80, (3, 3), pads=[1] * 4),
        depthwise(S8, S8, 21, (3, 3), strides=[2, 2], dilations=[1, 2], pads=[4, 7, 0, 6]),
        depthwise(U8, U8, 3, (5, 2), 200, pads=[2, 0, 2, 0]),
    ]


@pytest.fixture
def unsigned_inputs(monkeypatch):
    """A double of the retyping, so that ConvInteger shows the sums of QLinearConv's kernels."""
    monkeypatch.setattr(Quantized, "retyped", lambda x, dtype: x)


def test_sums_are_orts(unsigned_inputs):
    assert "call u8s8_gemm" in printed(every_kind_of_window())
    check(every_kind_of_window())


def test_conv_integer_never_saturates():
    """As ``quantize_dynamic`` writes it, with weights that use the whole range."""
    full_range = [sums(U8, S8, 16, 24, (3, 3), bits=8, group=group) for group in (1, 2)]
    check([*full_range, *every_kind_of_window()])


def test_with_the_vectors_and_tiles_of_avx512(unsigned_inputs):
    with trial((("geometry", "16x32"),)):
        check(every_kind_of_window()[::4])


def test_the_vnni_form_on_a_double_of_its_instruction():
    with vnni_double():
        check(every_kind_of_window())


@pytest.mark.parametrize("cpu", ["neon-dotprod", "neon-i8mm"])
def test_sums_on_arm(cpu, on_arm):
    check(every_kind_of_window(), machine=functools.partial(on_arm, cpu=cpu))


def test_the_vnni_form_assembles(tmp_path):
    """Built, not run."""
    results = [depthwise(U8, S8, 80, (3, 3)), depthwise(U8, U8, 80, (3, 3), 7)]
    kernels = compile_for("avx512-vnni", Model(results).proto, tmp_path)[2].details["kernels"]
    assert {"integer_depthwise_8_3_3", "integer_depthwise_16_3_3"} <= set(kernels)


def layer(x, channels, filters, taps, group=1, **attributes):
    weights = integers(S8, filters, channels // group, taps, taps)
    scales = (abs(random(filters)) + 1) / np.float32(400 * weights[0].size ** 0.5)
    operands = weights, scales, np.zeros(filters, S8), number(0.011), number(3, U8)
    bias = integers(np.int32, filters, bits=14)
    given = x, number(0.0213), number(3, U8)
    return op(
        "QLinearConv", *given, *operands, bias, group=group, pads=[taps // 2] * 4, **attributes
    )


def network():
    x = layer(fed(integers(U8, 2, 3, 21, 23), integers(U8, 1, 3, 5, 40)), 3, 32, 3, strides=[2, 2])
    pooled = op("MaxPool", layer(x, 32, 32, 3, group=32), kernel_shape=[3, 2], pads=[1] * 4)
    wide = layer(layer(pooled, 32, 256, 1), 256, 128, 3)
    return [layer(wide, 128, 128, 3), layer(wide, 128, 136, 1, strides=[2, 2])]


def test_a_network_of_full_range_weights_gives_orts_very_bytes():
    check(network())


def test_a_network_goes_from_bytes_to_bytes_with_no_copy_of_its_windows():
    run = printed(network()).partition("run:")[2]
    kernels = re.findall(r"call (\w+_gemm|\w+depthwise)", run)
    assert kernels == ["u8s8_gemm", "integer_depthwise", "u8s8_gemm", *["bounded_gemm"] * 3]
    assert run.count("is_gathered") == 4
    assert not re.search(r"^  loop .*: (float32|int32) =", run, re.MULTILINE)


@pytest.mark.parametrize("level", [0, 8, 40])
def test_windows_of_any_length_keep_their_bounded_sums_exact(level, unsigned_inputs):
    """One bright pixel among dim ones: only the windows that hold it must sum in int32."""
    x = (integers(U8, 1, 9, 11, 256) % (level + 1)).astype(U8)
    x[0, 4, 6, 130:250] = 255
    weights = np.full((128, 256, 3, 3), 60, S8)
    x = op("Transpose", fed(x), perm=[0, 3, 1, 2])
    check([op("ConvInteger", x, weights, pads=[1] * 4, dilations=[d, d]) for d in (1, 2)])


@pytest.mark.parametrize("scale", [0.25, -0.25])
def test_a_pool_of_dequantized_bytes(scale):
    x = op("DequantizeLinear", images(S8, 19), number(scale), number(-7, S8))
    result = op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 0, 1, 1], ceil_mode=1)
    assert ("call channelwise" in printed([result])) == (scale < 0)
    check([result], tolerance=0)


@pytest.mark.parametrize("factor", [1, 3])
def test_a_bias_joins_the_sums_only_where_it_has_their_scale(factor):
    scales = np.full(20, 2**-7, np.float32)
    own = scales * np.float32([0.5, 0.5 * factor] * 10)
    x = op("DequantizeLinear", images(U8, 8), number(0.5), number(3, U8))
    weights = op("DequantizeLinear", integers(S8, 20, 8, 1, 1, bits=7), scales, axis=0)
    bias = op("DequantizeLinear", integers(np.int32, 20, bits=14), own, axis=0)
    check([op("Conv", x, weights, bias)], tolerance=0)


@pytest.mark.parametrize(
    "cpu", ["avx2", "avx2-vnni", "avx512-vnni", "neon-dotprod", "sse2", "neon"]
)
def test_auto_takes_a_network_wherever_an_instruction_multiplies_bytes(cpu):
    x = layer(fed(integers(U8, 1, 3, 64, 64)), 3, 32, 3, strides=[2, 2])
    x = layer(layer(layer(x, 32, 32, 3, group=32), 32, 64, 1), 64, 64, 3)
    graph = from_model(Model([x]).proto)
    found = survey(graph, Target.for_cpu(named_cpu(cpu), {}))
    regions = partition(Links(graph), found, parse_options({})).regions
    assert regions == ([] if cpu in ("sse2", "neon") else [(0, 1, 2, 3)])
