import numpy as np
import pytest

from omep.compilers.embedded.rewrites.unsign_activations import unsign_activations
from omep.compilers.embedded.target import Target
from omep.graph.onnx_io import from_model
from omep.native.cpu import named_cpu
from tests.compilers.embedded.expressions import Model, calls, fed, number, op
from tests.support import assert_matches_ort, integers

STEP = 1 / 16


def pair(x, zero=0, step=STEP):
    parameters = number(step), number(zero, np.int8)
    return op("DequantizeLinear", op("QuantizeLinear", x, *parameters), *parameters)


def layer(op_type, x, *shape):
    """Its weights use the whole range, so that the byte instruction saturates."""
    weights = integers(np.int8, *shape), number(1 / 512), number(0, np.int8)
    return op(op_type, x, op("DequantizeLinear", *weights))


def conv(x):
    return layer("Conv", x, 16, 16, 3, 3)


def converted(*results, cpu="avx2"):
    graph = from_model(Model(results).proto)
    rewritten = unsign_activations(graph, Target.for_cpu(named_cpu(cpu), {}))
    return sum(node.op_type == "Unsign" for node in rewritten.nodes) // 2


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
