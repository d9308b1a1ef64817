"""Loops whose rows are shorter than a vector, when compiling or only at run time."""

from tests.compilers.embedded.expressions import calls, check, dynamic, fed, number, op, printed
from tests.support import int64, random

WIDTHS = [0, 1, 2, 3, 5, 6, 7, 8, 11, 12, 33]


def _decoded(x, bias):
    """Costly operations on both sides of a broadcast, as in a detector's boxes."""
    return op("Exp", op("Mul", op("Sigmoid", op("Add", x, bias)), bias))


def test_rows_merge_unless_an_operand_is_broadcast(machine):
    x = fed((3, 19, 2), (3, 19, 2), (1, 19, 2), (3, 1, 2), (3, 0, 2), (1, 1, 2))
    y = fed((3, 19, 2), (1, 19, 2), (1, 19, 2), (3, 19, 2), (3, 1, 2), (3, 19, 2))
    result = op("Sigmoid", op("Add", x, y))
    assert calls([result], "run_loop") == 1
    assert "2*select(" in printed([result])
    any_width = [dynamic(*((5, n) for n in WIDTHS), last) for last in ((5, 1), (1, 4))]
    column = fed(*[(5, 1)] * len(WIDTHS), (1, 1))
    others = [op("Tanh", op("Sub", *any_width)), op("Add", any_width[0], column)]
    check([result, *others], machine=machine)


def test_costly_work_moves_out_of_short_rows(machine):
    narrow, wide = (
        _decoded(fed((41, n), (0, n), (1, n)), fed((41, 1), (0, 1), (1, 1))) for n in (3, 63)
    )
    assert (calls([narrow], "run_loop"), calls([wide], "run_loop")) == (3, 1)
    x = dynamic(*((13, n) for n in WIDTHS))
    results = [narrow, _decoded(x, dynamic(*((n,) for n in WIDTHS)))]
    results.append(
        op("Concat", op("Tanh", op("Slice", x, int64(1), int64(3), int64(1))), x, axis=1)
    )
    check(results, machine=machine)


def test_rows_that_may_be_short_are_transposed_before_a_broadcast(machine):
    x = op("Transpose", fed(*((3, 50, n) for n in WIDTHS)), perm=[0, 2, 1])
    result = op("Add", op("Mul", x, random(50)), x)
    run = printed([result])
    assert run.index("  call transpose") < run.index("  loop ")
    check([result], machine=machine)


def test_short_reductions_run_across_the_rows(machine):
    x = dynamic(*((19, n) for n in WIDTHS[1:]))
    results = [op("Tanh", op("ReduceSum", x, int64(1))), op("ArgMax", x, axis=1)]
    assert calls(results[:1], "run_loop") == 3
    results += [op("ReduceMax", fed((19, n), (8, n)), int64(1)) for n in (2, 3, 4, 5)]
    check(results, machine=machine)


def test_rows_of_one_element_run_down_the_column(machine):
    x = dynamic((3, 19, 1), (3, 19, 5), (3, 1, 1), (0, 4, 1))
    scale = op("Relu", dynamic((3, 19, 1), (3, 19, 1), (1, 1, 1), (0, 4, 1)))
    results = [op("Softmax", x), op("Sub", x, op("ReduceMax", x, int64(-1))), op("Mul", x, scale)]
    assert printed(results[:1]).splitlines()[-1].count("reduce_") == 0
    check(results, machine=machine)


def test_short_rows_are_normalised_with_one_row_to_a_lane(machine):
    results = [op("Softmax", dynamic(*((41, n) for n in WIDTHS[1:]), (3, 5), (0, 5)))]
    for n in (2, 3):
        x = fed((3, 41, n), (1, 2, n), (0, 41, n))
        normalised = [op(name, x) for name in ("Softmax", "LogSoftmax", "LpNormalization")]
        normalised += [
            op(name, x, random(n), epsilon=0.1)
            for name in ("LayerNormalization", "RMSNormalization")
        ]
        assert all(calls([result], "transpose") == 2 for result in normalised)
        results += normalised
    assert calls([op("Softmax", fed((41, 40)))], "transpose") == 0
    check(results, machine=machine)


def test_tile_copies_long_runs_once_the_inner_axis_is_repeated():
    result = op("Tile", fed((50, 30, 2)), int64(4, 1, 3))
    assert "over [4, 9000]" in printed([result])
    check([result, op("Tile", op("Neg", dynamic((5, 1, 2), (0, 3, 1))), int64(2, 3, 2))])


def test_an_image_of_few_channels_is_transposed_before_it_grows():
    planes = op("Transpose", dynamic((1, 20, 30, 3), (2, 5, 4, 17)), perm=[0, 3, 1, 2])
    result = op("Resize", planes, None, number([1, 1, 2, 1.5]))
    text = printed([result])
    assert text.count("call transpose") == 1
    assert "from = in0" in text
    check([result])
