"""Operators that move elements, with shapes that are static, computed or fed."""

import itertools

import numpy as np
import pytest

from tests.compilers.embedded.expressions import (
    Model,
    calls,
    check,
    check_errors,
    dynamic,
    fed,
    follows_recent_ort,
    number,
    on_this_cpu,
    op,
    printed,
    size_of,
)
from tests.support import int64, ort_session, random

LARGEST, SMALLEST = 2**63 - 1, -(2**63)


def joined(*parts):
    return op("Concat", *(int64(p) if isinstance(p, int) else p for p in parts), axis=0)


def test_shape_arithmetic_costs_no_loop():
    x = fed((2, 5, 12), (1, 1, 12), (3, 7, 12))
    heads = op("Reshape", x, joined(size_of(x, 0), size_of(x, 1), -1, 4))
    rows = op("Mul", size_of(heads, 0), size_of(heads, 1))
    result = op("Relu", op("Reshape", heads, joined(rows, 12)))
    assert calls([result], "run_loop") == 1
    check([result])


def test_reshapes():
    x = dynamic((2, 3, 4), (1, 1, 2), (5, 2, 6))
    turned = op("Transpose", x, perm=[1, 0, 2])
    results = [
        op("Reshape", y, int64(*s)) for y in (x, turned) for s in ([-1], [0, -1, 2], [-1, 0])
    ]
    results += [op("Flatten", turned, axis=axis) for axis in (0, -1, 3)]
    results += [op("Reshape", x, fed(int64(4, -1), int64(0, 2), int64(-1, 1)))]
    results += [op("Squeeze", op("Unsqueeze", x, int64(-1, 1)), int64(1))]
    results += [op("Shape", x, start=-2), op("Size", x), op("Squeeze", fed((1, 3, 1)))]
    check([*results, *op("Dropout", x, outputs=2)])


@follows_recent_ort
def test_an_open_size_beside_an_empty_one():
    x = fed((2, 5, 12), (0, 5, 12), (2, 0, 12))
    computed = joined(size_of(x, 0), size_of(x, 1), -1, 4)
    given = fed(int64(10, -1), int64(0, -1), int64(-1, 0))
    check([op("Reshape", x, shape, allowzero=1) for shape in (computed, given)])


def test_an_empty_tensor_may_grow_without_reading_past_its_operands():
    x = op("Exp", op("Add", dynamic((2, 6), (0, 6)), op("Exp", dynamic((6,)))))
    shape = joined(size_of(x, 0), fed(int64(2, 3), int64(900, 900)))
    check([op("ReduceSum", op("Reshape", x, shape, allowzero=1), int64(0))])


def test_a_computed_zero_that_would_copy_another_size_is_an_error():
    """A documented difference: ORT gives an empty tensor of an unrelated shape."""
    x = fed((2, 3), (0, 3))
    whole = Model([op("Reshape", x, joined(-1, size_of(x, 0)))])
    _, empty = whole.feeds()
    assert ort_session(whole.proto, optimize=False).run(None, empty)[0].shape == (0, 3)
    with pytest.raises(Exception, match="size 0 would copy size 3"):
        on_this_cpu(whole.proto).run(None, empty)


@follows_recent_ort
def test_shapes_that_do_not_fit():
    shapes = [(3, 2), (4, 2), (-1, 4), (-1, -1), (-2, 3), (-6, -1)]
    check_errors(op("Reshape", fed((2, 3)), fed(*(int64(*shape) for shape in shapes))))
    check_errors(op("Squeeze", dynamic((1, 3), (2, 3)), int64(0)))
    check_errors(op("Concat", dynamic((2, 3), (2, 4)), dynamic((1, 3)), axis=0))
    parts = fed(int64(1, 4), int64(2, 4), int64(-1, 6), int64(1, 1))
    check_errors(op("Split", fed((5,)), parts, outputs=2)[0])


def test_sizes_that_overflow_are_refused():
    shape = fed(int64(2**32, 2**32), int64(2**62, 4), int64(2**25, 2**25), int64(-1, 2))
    whole = Model([op("Expand", fed((1, 1)), shape)])
    session = on_this_cpu(whole.proto)
    for feed in whole.feeds():
        with pytest.raises(Exception, match=r"too large|negative|allocate"):
            session.run(None, feed)


def test_slices_with_any_bounds():
    bounds = [SMALLEST, -9, -5, -1, 0, 2, 4, 5, 2**31 - 1, LARGEST]
    starts, ends = (
        fed(*map(int64, side)) for side in zip(*itertools.product(bounds, bounds), strict=True)
    )
    x = dynamic((5, 2), (5, 2), (1, 3))
    results = [op("Slice", x, starts, ends, int64(0), int64(step)) for step in (1, 3, -1, -2)]
    for start, end, step in [(1, LARGEST, 2), (-1, SMALLEST, -1), (-3, -1, 1), (0, 9, LARGEST)]:
        results.append(op("Slice", x, int64(start), int64(end), int64(-2), int64(step)))
    results.append(op("Slice", x, int64(0), op("Sub", size_of(x, 1), int64(3))))
    check(results, tolerance=0)
    check([op("Slice", x, starts=[1, -1], ends=[99, 99])], opset=9)


@follows_recent_ort
def test_splits_and_joins():
    x, other = dynamic((4, 6), (2, 1), (0, 0)), dynamic((4, 2), (2, 0), (0, 3))
    check(
        [
            *op("Split", x, num_outputs=3, outputs=3),
            *op("Split", x, num_outputs=2, outputs=2, axis=1),
            *op("Split", fed((2, 5), (3, 5)), int64(0, 2, 3), outputs=3, axis=1),
            op("Concat", x, other, op("Neg", x), axis=-1),
            op("Concat", op("Transpose", x), op("Transpose", other), axis=0),
        ]
    )


def test_a_sliced_reduction_is_stored_in_another_order():
    x = op("ReduceSumSquare", dynamic((4, 2, 4, 2, 3)), int64(1, 2), keepdims=0)
    starts, ends = fed(int64(1, 1)), fed(int64(-1, 7))
    check([op("Slice", x, starts, ends, int64(0, -1), int64(3, 1))])


def test_tensors_made_from_sizes():
    x = dynamic((3, 1), (1, 1), (0, 1))
    length = op("Squeeze", size_of(x, 0), int64(0))
    check(
        [
            op("Expand", x, fed(int64(2, 1, 4), int64(1, 5, 0), int64(1, 1, 2))),
            op("Tile", x, fed(int64(2, 3), int64(0, 1), int64(2, 2))),
            op("ConstantOfShape", op("Shape", x), value=int64(7)),
            op("Range", np.array(0), length, np.array(1)),
            op("Range", length, np.array(-4), fed(np.array(-2), np.array(3))),
            op("Range", number(0.5), fed(number(3), number(-1)), number(0.25)),
            op("EyeLike", dynamic((3, 5), (2, 1)), k=1),
        ]
    )
    check_errors(op("Range", np.array(0), np.array(5), fed(np.array(1), np.array(0))))


@follows_recent_ort
def test_space_to_depth_in_either_order():
    x = fed((2, 3, 4, 6), (1, 3, 2, 2))
    check([op("SpaceToDepth", x, blocksize=2, mode=mode) for mode in ("DCR", "CRD")], opset=28)


def test_triangles():
    x, diagonal = dynamic((2, 4, 9), (1, 5, 1), (1, 0, 3)), fed(*map(np.array, (1, -2, 0, 99, -99)))
    results = [op("Trilu", x, k, upper=upper) for k in (None, diagonal) for upper in (0, 1)]
    check([*results, op("Trilu", fed(random(3, 3) > -9), upper=0)])


def test_a_slice_from_a_fed_start_is_copied_along_its_rows():
    start = fed(int64(18), int64(2))
    results = [op("Slice", fed((9, 24, 40)), start, int64(99), int64(1))]
    (copy,) = [line for line in printed(results).splitlines() if "loop out0" in line]
    assert "= in0[i0*960 + i1 + " in copy
    check(results)


def test_a_concat_takes_the_order_of_most_of_its_parts_of_unknown_length():
    turned = op("Transpose", fed((5, 40, 3), (5, 40, 7)), perm=[2, 0, 1])
    plain = [fed((2, 5, 40), (n, 5, 40)) for n in (9, 11)]
    results = [op("Concat", turned, *plain, axis=0)]
    assert calls(results, "transpose") == 1
    check(results)
