"""Which row of the kernel table runs a convolution or a pool, as the printed IR shows it."""

import re

import numpy as np
import pytest

from tests.compilers.embedded.expressions import calls, fed, number, op, printed, refusals
from tests.support import integers, random


def channels_last(*shape):
    return op("Transpose", fed(shape), perm=[0, 3, 1, 2])


def kernels(result, **choices):
    """Those that a run calls."""
    run = printed([result], **choices).partition("run:")[2]
    return set(re.findall(r"call (\w+)", run)) - {"transpose"}


def test_every_convolution_operator_is_lowered_to_one_conv_step():
    x, weights = fed((1, 16, 9, 9)), random(16, 16, 2, 2)
    whole, filters = fed(integers(np.uint8, 1, 16, 9, 9)), integers(np.int8, 16, 16, 2, 2)
    scale, unsigned, signed = number(0.1), number(3, np.uint8), number(0, np.int8)
    for result in (
        op("Conv", x, weights),
        op("ConvTranspose", x, weights, strides=[2, 2]),
        op("ConvInteger", whole, filters),
        op("QLinearConv", whole, scale, unsigned, filters, scale, signed, scale, unsigned),
    ):
        text = printed([result], after="lowering")
        assert text.count("\n  conv\n") == 1
        assert "call " not in text


@pytest.mark.parametrize(
    ("weights", "attributes", "kernel"),
    [
        ((64, 64, 3, 3), {}, "winograd"),
        ((64, 64, 3, 3), {"strides": [2, 2]}, "direct_conv"),
        ((64, 64, 1, 1), {}, "direct_conv"),
        ((64, 16, 3, 3), {"group": 4}, "direct_conv"),
        ((64, 1, 3, 3), {"group": 64}, "channelwise"),
        ((1, 64, 1, 1), {}, "channelwise"),
    ],
)
def test_the_kernel_for_floats(weights, attributes, kernel):
    result = op("Conv", channels_last(1, 40, 40, 64), random(*weights), **attributes)
    assert kernels(result) == {kernel}


def test_narrow_layers_stay_in_the_layout_of_the_regions_edges():
    hidden = op("Relu", op("Conv", fed((1, 3, 64, 64)), random(4, 3, 3, 3), pads=[1] * 4))
    result = op("Conv", op("MaxPool", hidden, kernel_shape=[3, 3]), random(2, 4, 1, 1))
    run = printed([result]).partition("run:")[2]
    assert re.findall(r"^  (call \w+|loop)", run, re.MULTILINE) == ["call planar_conv"] * 3


def test_transformed_filters_keep_within_a_budget():
    """Each layer's would take 64 MiB, beside its own 9."""
    x = channels_last(1, 56, 56, 512)
    for _ in range(2):
        x = op("Conv", x, np.ones((512, 512, 3, 3), np.float32), pads=[1] * 4)
    run = printed([x]).partition("run:")[2]
    assert re.findall(r"call (winograd|direct_conv)", run) == ["winograd", "direct_conv"]


def test_a_pool_is_a_step_of_its_own():
    result = op("MaxPool", channels_last(1, 40, 40, 64), kernel_shape=[2, 2])
    assert "\n  pool\n" in printed([result], after="lowering")
    assert kernels(result) == {"channelwise"}


@pytest.mark.parametrize(
    ("weights", "group", "kernel"),
    [
        ((32, 16, 3, 3), 1, "s16_gemm"),
        ((16, 1, 3, 3), 16, "integer_depthwise_16_3_3"),
        ((32, 8, 3, 3), 2, "direct_conv"),
    ],
)
def test_the_kernel_for_bytes(weights, group, kernel):
    x = fed(integers(np.uint8, 1, 16, 9, 9))
    assert kernels(op("ConvInteger", x, integers(np.int8, *weights), group=group)) == {kernel}


def test_a_residual_and_its_activation_become_the_epilogue():
    x = channels_last(1, 40, 40, 64)
    total = op("Relu", op("Add", op("Conv", x, random(64, 64, 3, 3), pads=[1] * 4), x))
    assert calls([op("Transpose", total, perm=[0, 2, 3, 1])], "run_loop") == 0


def test_too_many_taps_are_refused_while_lowering():
    (reason,) = refusals([op("Conv", channels_last(1, 40, 40, 16), random(64, 16, 17, 17))])
    assert "taps" in reason
