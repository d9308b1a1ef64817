"""Products of bytes that are summed in int16 for as long as that is exact."""

import numpy as np
import pytest

from omep.native.cpu import host_cpu
from tests.compilers.embedded.expressions import Model, calls, check, fed, number, on_this_cpu, op


def spread(dtype, centre, deviation, *shape):
    limits = np.iinfo(dtype)
    rng = np.random.default_rng([centre, deviation, *shape])
    return rng.normal(centre, deviation, shape).clip(limits.min, limits.max).astype(dtype)


def test_every_length_of_run_at_every_edge():
    """The deviations reach from sums that always fit to pairs that saturate."""
    results = []
    for depth, columns in [(128, 128), (163, 137), (512, 600), (1170, 153)]:
        runs = [
            (zero, d, rows)
            for zero in (0, 9, 128, 255)
            for d, rows in ((3, 13), (9, 1), (9, 11), (25, 15), (60, 12))
        ]
        a = fed(*(spread(np.uint8, zero, d, rows, depth) for zero, d, rows in runs))
        zero = fed(*(number(zero, np.uint8) for zero, _, _ in runs))
        for deviation in (4, 20, 70):
            w = spread(np.int8, 0, deviation, depth, columns)
            results += [op("MatMulInteger", a, w, zero), op("MatMulInteger", a, w)]
    assert calls(results, "bounded_gemm") == len(results)
    check(results)


@pytest.mark.parametrize("zero", [0, 128])
def test_sums_on_both_sides_of_the_limit(zero):
    """Where all inputs are equal and all weights are, the bound is reached."""
    steps = np.arange(-zero, 256 - zero).repeat(24)
    a = fed(np.broadcast_to((steps + zero).astype(np.uint8)[:, None], (len(steps), 256)).copy())
    sizes = np.array([1, 4, 5, 8, 9, 16, 17, 32, 33, 63, -4, -8, -16, -32, -33, -64], np.int8)
    w = np.tile(sizes.repeat(48), (256, 1))
    whole = Model([op("MatMulInteger", a, w, number(zero, np.uint8))])
    assert calls(whole.results, "bounded_gemm") == 1
    (got,) = on_this_cpu(whole.proto).run(None, *whole.feeds())
    np.testing.assert_array_equal(got, np.outer(steps, w[0].astype(int)) * 256)


@pytest.mark.skipif("avx2" not in host_cpu().features, reason="ORT saturates only on x86")
def test_a_zero_point_whose_own_products_saturate():
    a = fed(spread(np.uint8, 250, 1, 12, 256))
    check([op("MatMulInteger", a, np.full((256, 128), 100, np.int8), number(250, np.uint8))])
