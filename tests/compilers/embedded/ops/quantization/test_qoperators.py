"""Operators from bytes to bytes, in ORT's QOperator format and as QDQ groups."""

import functools

import numpy as np
import pytest

from tests.compilers.embedded.expressions import Model, calls, check, fed, number, op, printed
from tests.support import integers, ort_session, random

contrib = functools.partial(op, domain="com.microsoft")


def check_steps(results, machine):
    """A value on the edge between two steps may round either way."""
    whole = Model(results, 21)
    session, reference = machine(whole.proto), ort_session(whole.proto, optimize=False)
    for feed in whole.feeds():
        pairs = zip(session.run(None, feed), reference.run(None, feed), strict=True)
        for result, (got, wanted) in zip(results, pairs, strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            differences = abs(got.astype(int) - wanted)
            assert differences.max() <= 1, result.call.op_type
            assert differences.mean() < 0.02, result.call.op_type
            assert len(np.unique(wanted)) > 5


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_orts_own_operators(dtype, machine):
    middle = 128 if dtype == np.uint8 else 0
    x = fed(integers(dtype, 2, 19, 5, 7), integers(dtype, 1, 19, 3, 11))
    first = x, number(0.0213), number(middle - 9, dtype)
    second = fed(integers(dtype, 19, 1, 1)), number(0.0171), number(middle + 5, dtype)
    into = number(0.0371), number(middle + 3, dtype)
    matrix = fed(integers(dtype, 9, 70)), *first[1:]
    weights = integers(np.int8, 40, 70, bits=7), abs(random(40)) / 900, np.zeros(40, np.int8)
    bias = integers(np.int32, 40, bits=14)
    results = [contrib(name, *first, *second, *into) for name in ("QLinearAdd", "QLinearMul")]
    results += [
        contrib("QLinearAdd", *first, *second, into[0]),
        contrib("QLinearSigmoid", *first, number(1 / 256), number(middle - 128, dtype)),
        contrib("QLinearLeakyRelu", *first, *into, alpha=0.13),
        contrib("QLinearGlobalAveragePool", *first, number(0.00371), into[1]),
        contrib("QLinearConcat", *into, *first, x, *into, axis=1),
        contrib("QGemm", *matrix, *weights, bias, *into, transB=1, alpha=0.7),
        op("MaxPool", x, kernel_shape=[3, 2], pads=[1, 1, 1, 0], strides=[2, 1]),
    ]
    check_steps(results, machine)


def residual_block():
    def through_bytes(x, scale, zero):
        step = number(scale), number(zero, np.uint8)
        return op("DequantizeLinear", op("QuantizeLinear", x, *step), *step)

    filters = (
        integers(np.int8, 136, 136, 3, 3, bits=7),
        abs(random(136)) / 9000,
        np.zeros(136, np.int8),
    )
    # Channels last, as between the layers of a network.
    pixels = fed(integers(np.uint8, 2, 9, 7, 136), integers(np.uint8, 1, 1, 3, 136))
    x = op("Transpose", pixels, perm=[0, 3, 1, 2])
    # ORT gives each reader a DequantizeLinear of its own.
    x, skip = (op("DequantizeLinear", x, number(0.0213), number(120, np.uint8)) for _ in range(2))
    y = op("Conv", x, op("DequantizeLinear", *filters, axis=0), random(136), pads=[1] * 4)
    total = op("Add", through_bytes(y, 0.0231, 130), skip)
    result = op("QuantizeLinear", total, number(0.0413), number(125, np.uint8))
    return op("Transpose", result, perm=[0, 2, 3, 1])


def test_a_residual_block_agrees_with_ort(machine):
    check_steps([residual_block()], machine)


def test_a_residual_block_goes_from_sums_to_bytes_in_its_epilogue():
    text = printed([residual_block()], opset=21)
    assert calls([residual_block()], "bounded_gemm", 21) == 1
    assert " c: " not in text


def test_quantising_and_dequantising_at_once_is_exact(machine):
    samples = np.concatenate([np.arange(-700, 700) / 8, [np.nan, np.inf, -np.inf, 1e9, -1e9]])
    x, results = fed(samples.astype(np.float32)), []
    for dtype in (np.uint8, np.int8, np.int16):
        for zero, other in [(0, 0), (7, 7), (7, 0), (0, 7)]:
            whole = op("QuantizeLinear", x, number(0.25), number(zero, dtype))
            results.append(op("DequantizeLinear", whole, number(0.5), number(other, dtype)))
    check(results, machine=machine, tolerance=0, opset=21)
