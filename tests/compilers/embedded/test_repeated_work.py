"""A costly value is computed once, however many passes read it."""

import numpy as np
import pytest

from tests.compilers.embedded.expressions import calls, check, fed, number, op, printed, source
from tests.support import int64, random

X = fed((5, 40, 24), (1, 40, 24))


def _spelled_softmax(x, axis):
    powers = op("Exp", op("Sub", x, op("ReduceMax", x, int64(axis))))
    return op("Div", powers, op("ReduceSum", powers, int64(axis)))


@pytest.mark.parametrize(
    "result",
    [
        op("Softmax", X, axis=1),
        _spelled_softmax(X, 1),
        op("LayerNormalization", op("Exp", X), random(40, 24), axis=1),
        op("LpNormalization", op("Exp", X), axis=1),
    ],
)
def test_terms_of_a_reduction_down_columns_are_stored(result):
    text = printed([result])
    assert text.count("exp(") + text.count("exp_nonpositive(") == 1
    check([result])


def test_a_row_keeps_the_part_of_its_terms_that_the_result_needs():
    result = op("RMSNormalization", op("Atan", X), random(24))
    assert calls([result], "run_loop") == 1
    # One is in the sum of squares. The result reads the row back.
    assert source([result]).count("atan_f32(") == 1
    check([result])


def test_a_thin_product_joins_the_loop_after_it():
    result = op("Relu", op("Gemm", fed((9, 2), (1, 2)), random(2, 40), random(40)))
    assert calls([result], "run_loop") == 1
    check([result])


def test_quantizing_again_gives_the_same_bytes():
    whole = fed(np.arange(256, dtype=np.uint8).reshape(16, 16))
    real = op("Transpose", op("DequantizeLinear", whole, number(0.037), number(3, np.uint8)))
    same, other = (op("QuantizeLinear", real, number(0.037), number(n, np.uint8)) for n in (3, 4))
    assert "quantized" not in printed([same])
    check([same, other])


def test_a_joined_output_is_transposed_only_in_part():
    turned = op("Transpose", fed((200, 50), (200, 70)))
    result = op("Concat", turned, fed((50, 64), (70, 64)), axis=1)
    assert calls([result], "transpose") == 1
    check([result])


def test_a_reduction_is_not_repeated_for_each_copy_that_expand_makes():
    largest = op("ReduceMax", fed((1, 32, 384), (7, 32, 384)), int64(2))
    result = op("Expand", largest, op("Concat", fed(int64(7)), int64(1, 2), axis=0))
    assert "reduce_" not in printed([result]).splitlines()[-1]
    check([result])


def test_a_function_with_one_value_for_each_short_row_has_a_loop_of_its_own():
    def outer(columns):
        return op("Einsum", op("Atan", fed((300,))), fed((columns,)), equation="a,b->ab")

    assert calls([outer(5)], "run_loop") > calls([outer(512)], "run_loop")
    check([outer(5), outer(512)])


def test_a_thin_product_transposes_its_right_side_once():
    result = op(
        "MatMul", fed((7, 50, 2), (1, 3, 2)), op("Transpose", fed((64, 7, 2)), perm=[1, 2, 0])
    )
    assert calls([result], "transpose") == 1
    check([result])


def test_a_thin_product_of_halves_is_one_loop():
    x, weights = (random(*shape).astype(np.float16) for shape in ((50, 3), (3, 64)))
    result = op("MatMul", fed(x), weights)
    assert "gemm" not in printed([result])
    check([result], tolerance=2e-3)


def test_sums_down_columns_are_stored_before_each_becomes_a_row():
    result = op("Einsum", op("Neg", fed((500, 128), (3, 128))), fed((10,)), equation="ab,y->by")
    assert "mul(reduce_add" not in printed([result])
    check([result])


def test_operands_that_run_across_each_other_are_turned_before_they_are_reduced():
    total = op("Add", op("Transpose", fed((96, 128), (5, 128))), fed((128, 96), (128, 5)))
    result = op("ReduceMax", total, int64(1))
    assert calls([result], "transpose") == 1
    check([result])


def test_rows_that_may_be_gathered_many_times_are_turned_first():
    data = op("Transpose", fed((7, 24, 14, 12)), perm=[2, 1, 3, 0])
    result = op("Gather", data, fed(np.arange(100) % 14, int64(3)))
    text = printed([result])
    assert text.index("call transpose") < text.index("loop out0")
    check([result])


def test_gathered_rows_are_copied_whole_before_they_are_transposed():
    rows = op("Gather", fed((128, 96)), fed(np.arange(800).reshape(80, 10) % 128))
    result = op("Transpose", rows, perm=[0, 2, 1])
    assert calls([result], "transpose") == 1
    check([result])
