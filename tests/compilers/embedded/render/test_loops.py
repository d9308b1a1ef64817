"""Generated loops and the transposing kernel, at every remainder of a vector and of a block."""

import itertools

import numpy as np
from onnx import TensorProto

from tests.compilers.embedded.expressions import (
    Model,
    calls,
    check,
    dynamic,
    fed,
    number,
    on_this_cpu,
    op,
    printed,
    source,
)
from tests.support import int64, random

WIDTHS = [*range(35), 47, 48, 49, 63, 64, 65, 129]
#: The last ones are large enough to be cut into blocks for threads.
SHAPES = [(1 + i % 5, width) for i, width in enumerate(WIDTHS)] + [
    (0, 5),
    (700, 131),
    (37, 2500),
    (2, 70001),
]


def test_elementwise_loops_of_each_element_size(machine):
    x = dynamic(*SHAPES)
    row = dynamic(*((width if width % 3 else 1,) for _, width in SHAPES))
    column = dynamic(*((height, 1) for height, _ in SHAPES))
    is_less = op("Less", x, row)
    check(
        [
            op("Tanh", op("Add", op("Mul", x, row), column)),
            is_less,
            op("Where", is_less, op("Cast", x, to=11), number(2, np.float64)),
            op("Add", op("Cast", x, to=5), op("Cast", column, to=5)),
            op("Slice", x, int64(-1), int64(-(2**63)), int64(1), int64(-2)),
            op("Concat", x, column, x, axis=1),
        ],
        machine=machine,
    )


def test_reductions_along_rows_and_down_columns(machine):
    x = dynamic(*SHAPES)
    results = [op(f"Reduce{kind}", x, int64(axis)) for kind in ("Sum", "Max") for axis in (0, 1)]
    results += [op("Softmax", x), op("Softmax", x, axis=0), op("ReduceMean", op("Abs", x))]
    filled = [shape for shape in SHAPES if min(shape)]
    scale = dynamic(*(shape[1:] for shape in filled))
    results.append(op("LayerNormalization", dynamic(*filled), scale, scale, epsilon=0.01))
    results.append(op("CumSum", dynamic(*SHAPES[:-1]), number(0, np.int64)))
    check(results, machine=machine)


def test_gathers_along_each_axis(machine):
    shapes = [shape for shape in SHAPES[:-1] if min(shape)]
    x = dynamic(*shapes)
    picks = [dynamic(*(np.arange(-s[a], s[a])[::-1].copy() for s in shapes)) for a in (0, 1)]
    check([op("Gather", x, picks[axis], axis=axis) for axis in (0, 1)], machine=machine)


def test_transposes(machine):
    edges = [0, 1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 63, 64, 65, 130]
    shapes = [(2, rows, columns) for rows in edges for columns in edges[rows % 2 :: 2]]
    thin = [(thin, long) for thin in (2, 3, 4, 5, 8, 15, 31) for long in (33, 47, 48, 49, 9001)]
    shapes += [(1, *sizes[::step]) for sizes in thin for step in (1, -1)]
    x = dynamic(*shapes)
    results = [op("Transpose", x, perm=order) for order in ([0, 2, 1], [2, 1, 0], [1, 0, 2])]
    for dtype in (np.int8, np.int16, np.int64):
        whole_numbers = dynamic(*((40 * array).astype(dtype) for array in x.examples))
        results.append(op("Transpose", whole_numbers, perm=[0, 2, 1]))
    assert calls(results, "transpose") == len(results) - 1
    check(results, machine=machine, tolerance=0)


def test_transposes_of_axes_that_turn_out_to_have_size_1():
    x = dynamic(*itertools.product((1, 5), (1, 300), (1, 3), (1, 9)))
    orders = [[3, 2, 1, 0], [1, 3, 0, 2], [2, 3, 0, 1]]
    results = [op("Transpose", x, perm=order) for order in orders]
    every_other = op("Slice", x, int64(0), int64(999), int64(1), int64(2))
    turned = op("Transpose", every_other, perm=[0, 1, 3, 2])
    results.append(op("Concat", turned, turned, axis=3))
    assert calls(results, "transpose") == 5
    check(results, tolerance=0)


def test_bytes_are_transposed_before_they_are_widened(machine):
    shapes = [(2, 70, 48), (1, 1, 48), (3, 33, 48)]
    x = fed(*((40 * random(*shape)).astype(np.int8) for shape in shapes))
    turned = op("Cast", op("Transpose", x, perm=[0, 2, 1]), to=TensorProto.FLOAT)
    result = op("Mul", turned, random(48, 1))
    assert "element_bytes = 1" in printed([result])
    assert calls([result], "transpose") == 1
    check([result], machine=machine, tolerance=0)


def test_reductions_along_a_row_read_the_transposed_copy_too(machine):
    x = fed((3, 50, 96), (3, 1, 96), (3, 7, 96))
    turned = op("Transpose", fed((1, 96, 50), (1, 96, 9), (1, 96, 1)), perm=[0, 2, 1])
    total = op("Add", x, turned)
    results = [op("Softmax", total), op("LayerNormalization", total, random(96))]
    for result in results:
        assert calls([result], "transpose") == 1
        assert "load_strided" not in source([result])
        check([result], machine=machine)


def test_a_chain_is_one_loop():
    x = fed((3, 20), (1, 20))
    chain = op("Mul", op("Sigmoid", op("Add", x, number(1))), op("Tanh", x))
    centred = op("Sub", chain, op("ReduceMean", chain, int64(-1)))
    assert calls([centred], "run_loop") == 1
    check([centred])


def test_a_long_chain_and_a_much_shared_value():
    x = fed((5, 9))
    for _ in range(150):
        x = op("Tanh", op("Add", x, op("Mul", x, random(9) / 9)))
    check([x], tolerance=1e-4)


def test_long_sums_lose_nothing_to_their_length():
    tenths = np.full(3_000_000, 0.1, np.float32)
    wide, narrow = (tenths.reshape(-1, columns) for columns in (20, 3))
    sums = [(dynamic(tenths), 0), (fed(tenths), 0), (dynamic(wide), 0), (fed(narrow), 0)]
    results = [op("ReduceMean", x, int64(axis)) for x, axis in sums]
    results += [op("ReduceMean", op("Sqrt", op("Mul", x, x)), int64(axis)) for x, axis in sums]
    scans = [op("CumSum", dynamic(x), number(0, np.int64)) for x in (tenths, wide)]
    whole = Model(results + scans)
    *means, along, down = on_this_cpu(whole.proto).run(None, *whole.feeds())
    for mean in means:
        np.testing.assert_allclose(mean, tenths[0], rtol=5e-7)
    np.testing.assert_allclose(along, tenths.cumsum(dtype=np.float64), rtol=1e-7)
    np.testing.assert_allclose(down, wide.cumsum(0, np.float64), rtol=1e-7)


def test_a_masked_sum_and_a_sum_of_gathered_rows(machine):
    lengths = [0, 1, 7, 8, 9, 16, 17, 41]
    x = fed(*((2, n, 1030) for n in lengths))
    masked = op("ReduceSum", op("Mul", x, fed(*((2, n, 1) for n in lengths))), int64(1))
    ids = fed(*(np.arange(3 * n).reshape(3, n) % 11 - 5 for n in lengths))
    rows = op("Gather", random(6, 21), ids)
    # The lanes run along the columns, which a last axis of size 1 would rule out.
    assert "[2, 1030]" in printed([masked])
    check([masked, op("ReduceMean", rows, int64(1))], machine=machine)


def test_strides_are_ordered_whatever_a_typical_size_is():
    x = op("Reshape", fed((50, 64), (100, 64)), int64(50, -1, 64))
    result = op("Tanh", op("MatMul", x, random(64, 32)))
    assert calls([result], "run_loop") == 0
    check([result])


def test_a_sum_and_a_concat_of_many_inputs():
    parts = [fed((3, 5), (1 + i % 2, 5)) for i in range(200)]
    check([op("Sum", *parts[:20]), op("Concat", *parts[:20], axis=0)])
    for name, attributes in (("Sum", {}), ("Concat", {"axis": 0})):
        quarter, whole = (len(source([op(name, *parts[:n], **attributes)])) for n in (50, 200))
        assert whole < 5 * quarter
    check([op("Sum", *[fed((3, 5))] * 1500)], tolerance=0)


def test_an_operand_that_lies_across_the_others_is_transposed_first(machine):
    x = dynamic((2, 19, 21), (2, 19, 21), (1, 19, 21), (2, 0, 3))
    turned = op(
        "Transpose", dynamic((2, 21, 19), (1, 21, 1), (2, 1, 19), (2, 3, 1)), perm=[0, 2, 1]
    )
    result = op("Add", turned, x)
    assert calls([result], "transpose") == 1
    repeated = op("Expand", op("Transpose", dynamic((21, 19), (0, 2))), int64(3, 1, 1))
    assert calls([repeated], "run_loop") == calls([repeated], "transpose") == 1
    check([result, repeated], machine=machine, tolerance=0)


def test_long_rows_are_copied_and_filled_by_libc():
    results = []
    for dtype in (np.bool_, np.int16, np.float32):
        x = dynamic(
            *((9 * random(3, n)).astype(np.int8).astype(dtype) for n in (5, 64, 300, 50_001))
        )
        results += [op("Concat", x, x, axis=1), op("Gather", x, fed(int64(2, 0)))]
    column = op("Less", fed((3, 1)), number(0))
    results.append(op("Expand", column, fed(int64(1, 5), int64(1, 64), int64(1, 50_001))))
    assert all("__builtin_mem" in source([result]) for result in results)
    check(results, tolerance=0)


def test_the_width_of_short_rows_is_a_constant():
    results = [op("Add", fed((1, n), (40000, n)), fed((1, 1), (40000, 1))) for n in (2, 7, 8, 15)]
    assert source(results).count("first = 0, end = ") == len(results)
    check(results)
