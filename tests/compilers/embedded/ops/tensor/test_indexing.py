"""Operators that read or write at indices."""

import numpy as np
import pytest

from tests.compilers.embedded.expressions import (
    check,
    check_errors,
    dynamic,
    fed,
    follows_recent_ort,
    number,
    op,
    printed,
)
from tests.support import int64, random

OUTSIDE = (4, -5, 2**63 - 1, -(2**63), 2**32)


def test_gathers():
    x = dynamic((4, 3, 9), (2, 2, 2))
    picks = dynamic(int64(1, -2, 0, 0).reshape(2, 2), int64().reshape(0, 3))
    each = fed(np.arange(-4, 4).reshape(2, 2, 2) // 2)
    results = [op("Gather", x, picks, axis=axis) for axis in range(3)]
    results += [op("GatherElements", x, each, axis=axis) for axis in range(3)]
    results += [op("GatherND", x, fed(int64(1, -1, 0, 1).reshape(2, 2)))]
    results += [
        op("GatherND", fed(random(2, 5) > 0), fed(int64(4, -5).reshape(2, 1)), batch_dims=1)
    ]
    results += [op("Gather", op("Exp", op("Transpose", x)), fed(number(-1, np.int32)))]
    results += [
        op("GatherND", dynamic((1, 5), (2, 5)), fed(int64(4, 0).reshape(2, 1)), batch_dims=1)
    ]
    results += [op("Softmax", op("Gather", x, picks, axis=2))]
    check([*results, op("Gather", random(50, 20), op("Gather", int64(7, 49, 3), picks))])


def test_a_few_rows_are_gathered_before_they_are_computed():
    x, row = fed((3, 40, 9), (0, 40, 2)), fed((9,), (2,))
    places = op("Range", number(0), number(40), number(1))
    data = op("Mul", op("Tanh", op("Add", x, row)), op("Unsqueeze", places, int64(1)))
    counted = op("Range", number(0, np.int64), op("Size", fed((40,), (50,))), number(1, np.int64))
    picks = fed(int64(-1, 7), int64(39, 0))
    results = [op("Gather", data, picks, axis=1), op("Gather", op("Neg", counted), picks)]
    assert "over [in0.dim0, 40" not in printed(results[:1])
    check(results)


def test_repeated_images_are_turned_before_they_are_gathered():
    images = op("Relu", op("Transpose", fed((1, 30, 24), (2, 30, 24)), perm=[0, 2, 1]))
    result = op("Gather", images, fed(int64(0, 0, -1), int64()))
    text = printed([result])
    assert text.index("call transpose") < text.index("loop out0")
    check([result])


def test_scatters():
    x, rows = fed((4, 11)), fed(int64(3, -4, 3).reshape(3, 1))
    each = fed(int64(0, -1, 0, 2, 2, 1).reshape(3, 2))
    results = [op("ScatterND", x, each, fed((3,))), op("ScatterND", x, int64(1), fed((11,)))]
    for reduction in ("add", "mul", "max", "min"):
        results.append(op("ScatterND", x, rows, fed((3, 11)), reduction=reduction))
        results.append(op("ScatterElements", x, each, fed((3, 2)), reduction=reduction))
    for dtype in (np.bool_, np.int16, np.int64):
        data, updates = np.zeros((4, 3), dtype), fed(np.ones((3, 2), dtype))
        results.append(op("ScatterElements", data, each, updates, axis=1))
    none = dynamic(int64().reshape(0, 2), int64(1, 1).reshape(1, 2))
    check([*results, op("ScatterElements", x, none, dynamic((0, 2), (1, 2)))])


def test_a_scatter_into_a_shape_changes_it():
    x = fed((2, 6), (4, 6))
    shape = op("ScatterND", op("Shape", x), int64(0, 1).reshape(2, 1), fed(int64(3, -1)))
    check([op("Reshape", x, shape)])


def test_one_hot():
    indices = fed(int64(0, 4, -1, 5, -6, 2).reshape(2, 3))
    depth = fed(np.array(5), np.array(1))
    check([op("OneHot", indices, depth, number([-1, 3]), axis=axis) for axis in (0, 1, -1)])


@pytest.mark.parametrize("name", ["Gather", "GatherND", "ScatterND", "ScatterElements"])
def test_an_index_out_of_range(name):
    indices = fed(*(int64(0, index).reshape(2, 1) for index in (3, *OUTSIDE)))
    updates = [fed((2, 1))] * name.startswith("Scatter")
    check_errors(op(name, fed((4, 1)), indices, *updates))


@follows_recent_ort
def test_an_index_out_of_range_by_elements():
    check_errors(op("GatherElements", fed((4,)), fed(*(int64(0, i) for i in (3, *OUTSIDE)))))


def test_an_index_that_is_spread_over_nothing_is_never_used():
    indices = op("Expand", fed(int64(1), int64(2**40)), fed(int64(3), int64(0)))
    data = op("Expand", fed((4, 1)), fed(int64(1, 3), int64(1, 0)))
    rows = op("GatherND", data, fed(int64(1), int64(2**40)))
    check([op("ReduceSum", x, int64(0)) for x in (op("Gather", fed((4, 8)), indices), rows)])
