"""Arm's dot products and matrix instructions, under emulation."""

import functools

import numpy as np
import pytest

from omep.compilers.embedded.pipeline import survey
from omep.compilers.embedded.target import Target
from omep.graph.onnx_io import from_model
from omep.native.cpu import named_cpu
from tests.compilers.embedded.expressions import Model, fed, op
from tests.compilers.embedded.ops.quantization.test_blocks import Blocks, check_formats
from tests.compilers.embedded.ops.quantization.test_linear import to_bf16
from tests.support import integers, ort_session, random

ROWS = (1, 2, 3, 5, 8, 15, 70)
each_cpu = pytest.mark.parametrize("cpu", ["neon-dotprod", "neon-i8mm"])


@each_cpu
def test_products_of_any_bytes_are_exact(cpu, on_arm):
    cases = [
        (np.uint8, np.int8, 37, 101),
        (np.int8, np.int8, 2500, 7),
        (np.uint8, np.uint8, 64, 48),
    ]
    results = []
    for left, right, k, n in cases:
        a = fed(*(integers(left, m, k) for m in ROWS))
        results.append(
            op("MatMulInteger", a, integers(right, k, n), integers(left), integers(right, n))
        )
    whole = Model(results)
    session = on_arm(whole.proto, cpu)
    assert "s8s8_gemm" in session.kernels
    for feed in whole.feeds():
        for got, a, result in zip(session.run(None, feed), feed.values(), results, strict=True):
            _, w, a_zero, w_zero = result.call.operands
            wanted = (a.astype(np.int32) - a_zero) @ (w.astype(np.int32) - w_zero)
            np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize(
    ("cpu", "form"),
    [("neon-dotprod", (8, 16, True, 70, 33)), ("neon-i8mm", (4, 16, False, 100, 217))],
)
def test_block_quantized_weights(cpu, form, on_arm):
    """Each format is slow to build. With i8mm, one or two rows still take the dot product."""
    check_formats([form], 4, functools.partial(on_arm, cpu=cpu))


def test_precision_int8_errs_by_about_a_step(on_arm):
    whole = Model([op("MatMul", fed(*((m, 250) for m in ROWS)), random(250, 53))])
    session = on_arm(whole.proto, "neon-i8mm", precision="int8")
    reference = ort_session(whole.proto)
    for feed in whole.feeds():
        (got,), (wanted,) = session.run(None, feed), reference.run(None, feed)
        assert 1e-3 < np.linalg.norm(got - wanted) / np.linalg.norm(wanted) < 0.02


def test_precision_bf16_rounds_the_inputs_and_sums_in_float32(on_arm):
    weights = [random(37, 101), random(1500, 7)]
    results = [op("MatMul", fed(*((m, len(w)) for m in ROWS)), w) for w in weights]
    heads = fed((1, 2, 41, 24))
    whole = Model([*results, op("Attention", heads, heads, heads)])
    session, reference = (
        on_arm(whole.proto, "neon-bf16", precision="bf16"),
        ort_session(whole.proto),
    )
    for feed in whole.feeds():
        *products, attended = session.run(None, feed)
        for got, a, w in zip(products, feed.values(), weights, strict=False):
            np.testing.assert_allclose(got, to_bf16(a).astype(float) @ to_bf16(w), 1e-5, 2e-4)
        assert 1e-4 < abs(attended - reference.run(None, feed)[-1]).max() < 0.05


@pytest.mark.parametrize("cpu", ["neon", "neon-dotprod", "neon-i8mm"])
def test_integer_layers_are_a_gain_only_with_dot_products(cpu):
    a, weights = fed(integers(np.uint8, 64, 256)), Blocks(4, 32, False, 256, 256)
    for result in (
        op("MatMulInteger", a, integers(np.int8, 256, 256)),
        weights.times(fed((64, 256)), 4),
    ):
        found = survey(from_model(Model([result]).proto), Target.for_cpu(named_cpu(cpu), {}))
        assert (sum(found.gains.values()) > 0) == (cpu != "neon")
