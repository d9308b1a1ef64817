"""Generated loops and the transposing kernel, at every remainder of a vector and of a block."""

import numpy as np

from tests.compilers.embedded.expressions import calls, check, dynamic, fed, number, op
from tests.support import int64, random

WIDTHS = [*range(35), 47, 48, 49, 63, 64, 65, 129]
#: The last ones are large enough to be cut into blocks for threads.
SHAPES = [(1 + i % 5, width) for i, width in enumerate(WIDTHS)] + [(0, 5), (700, 131), (2, 70001)]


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
    x = dynamic(*((2, rows, columns) for rows in edges for columns in edges[rows % 2 :: 2]))
    results = [op("Transpose", x, perm=order) for order in ([0, 2, 1], [2, 1, 0], [1, 0, 2])]
    assert calls(results[:1], "transpose") == 1
    results += [op("Transpose", op("Cast", x, to=to), perm=[0, 2, 1]) for to in (3, 7)]
    check(results, machine=machine, tolerance=0)


def test_a_chain_is_one_loop():
    x = fed((3, 20), (1, 7))
    chain = op("Mul", op("Sigmoid", op("Add", x, number(1))), op("Tanh", x))
    centred = op("Sub", chain, op("ReduceMean", chain, int64(-1)))
    assert calls([centred], "run_loop") == 1
    check([centred])


def test_a_long_chain_and_a_much_shared_value():
    x = fed((5, 9))
    for _ in range(150):
        x = op("Tanh", op("Add", x, op("Mul", x, random(9) / 9)))
    check([x], tolerance=1e-4)
