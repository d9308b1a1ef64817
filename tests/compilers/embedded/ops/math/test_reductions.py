"""Reductions, running totals, positions of extremes, softmax and the norms."""

import numpy as np
import pytest

from tests.compilers.embedded.expressions import (
    INF,
    NAN,
    Model,
    check,
    check_errors,
    dynamic,
    fed,
    follows_recent_ort,
    number,
    on_this_cpu,
    op,
)
from tests.support import int64, random

KINDS = ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare")
WITH_NAN = number(
    [[NAN, 1, 2], [1, NAN, 2], [3, 3, NAN], [NAN] * 3, [-INF, NAN, -INF], [INF, 0, INF]]
)


@follows_recent_ort
def test_each_reduction_over_each_kind_of_axes():
    x = dynamic((2, 3, 9), (1, 4, 1), (3, 0, 2))
    axes = [int64(-1), int64(0), int64(2, 0), int64(1, 2), None]
    results = [
        op(f"Reduce{kind}", x, axes[(i + j) % 5], keepdims=j)
        for i, kind in enumerate((*KINDS, "LogSumExp"))
        for j in range(2)
    ]
    results += [op(f"Reduce{kind}", x, noop_with_empty_axes=1) for kind in ("Sum", "L1")]
    results.append(op("ReduceLogSum", op("Abs", x), int64(1)))
    check([*results, op("ReduceMax", op("ReduceSum", op("Transpose", x), int64(0)), int64(1))])


def test_axes_as_attributes():
    check([op(f"Reduce{kind}", fed((2, 3, 4)), axes=[0, -1]) for kind in KINDS], opset=11)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@follows_recent_ort
def test_totals_of_integers_saturate(dtype):
    large = np.iinfo(dtype).max // 2 + 1
    x = fed(np.array([[3, -4, -6], [large] * 3, [-large] * 3], dtype))
    check([op(f"Reduce{kind}", x, int64(1)) for kind in KINDS])


def test_truth_values_and_infinities():
    flags = fed(random(4, 3) > 0)
    x = fed(number([[INF, 1], [-INF, -INF], [-INF, 1], [500, 501]]))
    results = [op(name, flags, int64(1)) for name in ("ReduceMax", "ReduceMin")]
    check([*results, op("ReduceLogSumExp", x, int64(1))])


def test_the_largest_of_numbers_with_a_nan_is_nan():
    """ORT's answer depends on where the NaN lies."""
    whole = Model([op("ReduceMax", fed(WITH_NAN), int64(1), keepdims=0)])
    (got,) = on_this_cpu(whole.proto).run(None, *whole.feeds())
    np.testing.assert_array_equal(got, WITH_NAN.max(1))


def test_positions_of_extremes_with_ties_and_nan():
    x = dynamic(WITH_NAN, WITH_NAN.T.copy(), random(5, 40).round(), (0, 0))
    results = [
        op(name, x, axis=axis, select_last_index=last, keepdims=last)
        for name in ("ArgMax", "ArgMin")
        for axis in (0, 1)
        for last in (0, 1)
    ]
    check([*results, op("ArgMax", fed(int64(2, 9, 9, -1)))])


@follows_recent_ort
def test_running_totals():
    x, axis = dynamic((2, 5, 11), (3, 1, 2), (2, 0, 3)), fed(*map(np.array, (1, -1, 0)))
    results = [
        op(name, x, axis, exclusive=exclusive, reverse=reverse)
        for name in ("CumSum", "CumProd")
        for exclusive in (0, 1)
        for reverse in (0, 1)
    ]
    others = [fed(np.arange(12, dtype=t).reshape(3, 4)) for t in (np.int32, np.int64, np.float64)]
    check([*results, *(op("CumSum", other, np.array(1)) for other in others)], opset=26)
    check_errors(op("CumSum", fed((2, 3)), fed(*map(np.array, (1, 2, -3)))))


@pytest.mark.parametrize("opset", [11, 13])
def test_softmax(opset):
    masked = number([[[-INF, 0, 1], [-INF] * 3], [[NAN, 0, 0], [1e4, -1e4, 0]]])
    x = dynamic((2, 3, 20), masked, (0, 2, 2))
    results = [op("Softmax", x, axis=axis) for axis in (0, 1, -1)]
    check([*results, op("LogSoftmax", dynamic((2, 3, 20), (1, 1, 1)), axis=1)], opset=opset)


def test_norms():
    x, scale = fed((2, 3, 20), (1, 3, 20), 5 + random(4, 3, 20)), random(20)
    check(
        [
            *op("LayerNormalization", x, scale, scale, outputs=3),
            op("LayerNormalization", x, random(3, 20), axis=1, epsilon=0.1),
            op("RMSNormalization", x, scale),
            op("SimplifiedLayerNormalization", x, scale, epsilon=0.1),
            op("LpNormalization", x, p=1, axis=1),
            op("LpNormalization", fed(number([[0, 0], [3, 4]]))),
        ]
    )
    check_errors(op("LayerNormalization", dynamic((2, 4), (2, 5)), dynamic((4,))))


@pytest.mark.parametrize("opset", [18, 19])
def test_a_pool_larger_than_its_padded_input(opset):
    window = {"kernel_shape": [3], "pads": [1, 0], "strides": [2]}
    results = []
    for x in (fed((2, 3, 1)), fed((2, 3, 1), (2, 3, 6))):
        results += [op("MaxPool", x, **window), op("AveragePool", x, count_include_pad=1, **window)]
    check(results, opset=opset)
