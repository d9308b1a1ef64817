import numpy as np
import pytest

from omep.compilers.embedded.rewrites.retype_activations import retype_activations
from omep.compilers.embedded.target import Target
from omep.graph.model import DType
from omep.graph.onnx_io import from_model
from omep.native.cpu import named_cpu
from tests.compilers.embedded.expressions import Model, calls, fed, number, op, refusals
from tests.support import assert_matches_ort, integers, random

STEP = 1 / 16


def pair(x, zero=0, step=STEP, dtype=np.int8):
    parameters = number(step), number(zero, dtype)
    return op("DequantizeLinear", op("QuantizeLinear", x, *parameters), *parameters)


def layer(op_type, x, *shape, bias=(), **attributes):
    """Its weights use the whole range, so that the byte instruction saturates."""
    weights = integers(np.int8, *shape), number(1 / 512), number(0, np.int8)
    return op(op_type, x, op("DequantizeLinear", *weights), *bias, **attributes)


def conv(x):
    return layer("Conv", x, 16, 16, 3, 3)


def converted(*results, cpu="avx2"):
    graph = from_model(Model(results).proto)
    rewritten = retype_activations(graph, Target.for_cpu(named_cpu(cpu), {}))
    return sum(node.attributes.get("to") == DType.UINT8 for node in rewritten.nodes)


def test_layers_between_pairs_give_what_ort_gives():
    images, rows = fed((1, 16, 6, 6)), fed((5, 32))
    results = [
        pair(conv(pair(images, 90))),
        pair(op("Relu", conv(pair(op("Neg", images), 100))), -128),
        pair(layer("MatMul", pair(rows, 80), 32, 24)),
    ]
    assert converted(*results) == 3
    assert calls(results, "u8s8_gemm") + calls(results, "bounded_gemm") == 3
    whole = Model(results, 21)
    assert_matches_ort(whole.proto, list(whole.feeds()), rtol=0, atol=STEP)


def test_layers_that_ort_runs_in_float32_stay_exact():
    images = fed((1, 16, 6, 6))
    shared = pair(images)
    assert converted(pair(conv(shared)), op("Neg", shared)) == 0
    after = pair(conv(pair(images)))
    assert converted(op("Neg", after), op("Abs", after)) == 0
    assert converted(conv(pair(images))) == 0
    assert converted(pair(op("Relu", conv(pair(images))))) == 0
    assert converted(after, cpu="avx512-vnni") == converted(after, cpu="neon") == 0


@pytest.mark.parametrize(("dtype", "lowest"), [(np.int8, -128), (np.uint8, 0)])
def test_every_surrounding_gives_what_ort_gives(dtype, lowest):
    def near_the_top(x):
        return pair(x, lowest + 210, dtype=dtype)

    def from_zero(x):
        return pair(x, lowest, dtype=dtype)

    def clipped(x, high):
        return op("Clip", x, number(0), number(high))

    def images():
        return conv(near_the_top(fed((1, 16, 6, 6))))

    def rows(op_type="Gemm", **attributes):
        return layer(op_type, near_the_top(fed((5, 32))), 32, 24, **attributes)

    def bias():
        return [op("DequantizeLinear", np.arange(24, dtype=np.int32), number(STEP / 512))]

    in_bytes = [
        from_zero(clipped(images(), 20)),
        rows("MatMul"),
        op("Relu", rows("MatMul")),
        rows(bias=bias()),
        near_the_top(rows(alpha=0.5)),
    ]
    exact = [
        images(),
        near_the_top(op("Relu", images())),
        from_zero(clipped(images(), 6)),
        near_the_top(op("Relu", rows("MatMul"))),
        op("Neg", op("Relu", rows())),
        rows(bias=[random(24)]),
        near_the_top(rows(bias=bias(), alpha=0.5)),
        near_the_top(rows(bias=bias(), beta=0.5)),
    ]
    assert (converted(*in_bytes), converted(*exact)) == (len(in_bytes), 0)
    whole = Model([*in_bytes, *exact], 21)
    assert_matches_ort(whole.proto, list(whole.feeds()), rtol=0, atol=STEP)


def test_grouped_convolutions_that_may_saturate_stay_on_ort():
    x = pair(fed((1, 16, 6, 6)))
    (reason,) = refusals([pair(layer("Conv", x, 16, 8, 3, 3, group=2))], 21)
    assert "may saturate" in reason
    assert not refusals([pair(layer("Conv", x, 16, 1, 3, 3, group=16))], 21)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("verify", [0, 1])
def test_layers_at_a_cut_give_what_ort_gives(verify):
    """Each has one half of a pair in its region."""
    before = pair(conv(pair(fed((1, 16, 6, 6)), 90)), 80)
    whole = Model([pair(conv(pair(op("Abs", before), 100)))], 21)
    left = {"Abs", "DequantizeLinear", "QuantizeLinear"}
    session = assert_matches_ort(
        whole.proto,
        list(whole.feeds()),
        rtol=0,
        atol=STEP,
        exclude_ops="Abs",
        left=left,
        verify=verify,
    )
    assert len(session.report().regions) == 2
