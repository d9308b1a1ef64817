"""How a MatMul's operands are laid out. The kernels have tests of their own."""

import numpy as np
import pytest

from tests.compilers.embedded.expressions import (
    Model,
    calls,
    check,
    fed,
    number,
    on_this_cpu,
    op,
    printed,
)
from tests.support import integers, random


def test_tiny_matrices_that_may_share_their_right_side_lie_together():
    tiny = op("Transpose", fed((2, 12, 4, 33)), perm=[2, 1, 0, 3])
    shared, own = (op("MatMul", tiny, x) for x in (fed((1, 33, 7), (12, 33, 7)), fed((12, 33, 7))))
    assert "a_batch = [48] by [264]" in printed([shared])
    assert "a = in0[" in printed([own])
    check([shared, own])


def test_an_integer_matmul_of_no_terms_gives_zeros():
    rows = fed(np.zeros((5, 0), np.uint8), np.zeros((2, 0), np.uint8))
    whole = Model([op("MatMulInteger", rows, np.zeros((0, 96), np.int8), number(3, np.uint8))])
    (got,) = on_this_cpu(whole.proto).run(None, next(whole.feeds()))
    np.testing.assert_array_equal(got, np.zeros((5, 96), np.int32), strict=True)


def test_weights_with_leading_axes_of_1_make_the_batch_more_rows():
    results = [
        op("MatMul", fed((5, 7, 1, 20), (0, 2, 1, 20)), random(1, 20, 40)),
        op("MatMul", fed((3, 20), (1, 20)), random(1, 1, 20, 40)),
        op("MatMul", fed((20,)), random(1, 20, 40)),
    ]
    assert "batches = 1\n" in printed(results[:1])
    check(results)


def test_a_float64_matrix_that_is_fed_is_packed_for_the_tile():
    shapes = [(30, 48, 28), (7, 5, 3), (1, 9, 17), (0, 4, 8), (6, 0, 9), (6, 4, 0)]
    left = fed(*(random(m, k).astype(float) for m, k, _ in shapes))
    right = fed(*(random(k, n).astype(float) for _, k, n in shapes))
    result = op("MatMul", left, right)
    assert "f64_gemm" in printed([result])
    check([result], tolerance=1e-12)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_bytes_that_avx2_cannot_multiply_stay_bytes_for_few_rows(dtype, machine):
    def product(*rows):
        a = fed(*(integers(dtype, count, 301) for count in rows))
        zeros = number(3, dtype), integers(dtype, 211)
        return op("MatMulInteger", a, integers(dtype, 301, 211), *zeros)

    few, many = product(1, 2, 3, 7, 40), product(40)
    assert (calls([few], "s16s8_gemm"), calls([many], "s16_gemm")) == (1, 1)
    check([few, many], machine=machine)
