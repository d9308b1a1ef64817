"""GEMMs of bytes that are summed in int16 for as long as that is exact."""

import numpy as np
import pytest

from omep.native.cpu import host_cpu
from tests.compilers.embedded.doubles import saturating_avx2
from tests.compilers.embedded.expressions import Model, fed, number, on_this_cpu, op

pytestmark = pytest.mark.skipif("avx2" not in host_cpu().features, reason="the kernel is for x86")


def spread(dtype, centre, deviation, *shape):
    limits = np.iinfo(dtype)
    rng = np.random.default_rng([centre, deviation, *shape])
    return rng.normal(centre, deviation, shape).clip(limits.min, limits.max).astype(dtype)


def saturated(a, w, zero):
    """Each pair of products is clipped to int16 before the zero point is taken off."""
    a, w = a.astype(np.int32), w.astype(np.int32)
    total = -int(zero) * w.sum(0) + np.zeros((len(a), 1), np.int32)
    for k in range(0, len(w), 2):
        total += (a[:, k : k + 2] @ w[k : k + 2]).clip(-32768, 32767)
    return total


def run_bounded(results, folder):
    """Each feed and its results, from a region in which every matmul is this kernel."""
    whole = Model(results)
    with saturating_avx2():
        session = on_this_cpu(whole.proto, dump_dir=folder)
    assert max(folder.glob("*/*.ir")).read_text().count("call bounded_gemm\n") == len(results)
    return [session.run(None, feed) for feed in whole.feeds()]


def test_every_length_of_run_at_every_edge(tmp_path):
    """The deviations reach from sums that always fit to pairs that saturate."""
    sizes = ((3, 13), (9, 1), (9, 11), (25, 15), (60, 12))
    runs = [(zero, d, rows) for zero in (0, 9, 128, 255) for d, rows in sizes]
    zero = fed(*(number(zero, np.uint8) for zero, _, _ in runs))
    results = []
    for depth, columns in [(128, 128), (163, 137), (512, 600), (1170, 153)]:
        a = fed(*(spread(np.uint8, zero, d, rows, depth) for zero, d, rows in runs))
        for deviation in (4, 20, 70):
            w = spread(np.int8, 0, deviation, depth, columns)
            results += [op("MatMulInteger", a, w, zero), op("MatMulInteger", a, w)]
    for run, outputs in enumerate(run_bounded(results, tmp_path)):
        for result, got in zip(results, outputs, strict=True):
            a, w, *has_zero = result.call.operands
            wanted = saturated(a.examples[run], w, runs[run][0] if has_zero else 0)
            np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("zero", [0, 128])
def test_sums_on_both_sides_of_the_limit(zero, tmp_path):
    """Where all inputs are equal and all weights are, the bound is reached."""
    steps = np.arange(-zero, 256 - zero).repeat(24)
    a = fed(np.broadcast_to((steps + zero).astype(np.uint8)[:, None], (len(steps), 256)).copy())
    sizes = np.array([1, 4, 5, 8, 9, 16, 17, 32, 33, 63, -4, -8, -16, -32, -33, -64], np.int8)
    w = np.tile(sizes.repeat(48), (256, 1))
    [[got]] = run_bounded([op("MatMulInteger", a, w, number(zero, np.uint8))], tmp_path)
    np.testing.assert_array_equal(got, np.outer(steps, w[0].astype(int)) * 256)


def test_a_zero_point_whose_own_products_saturate(tmp_path):
    a, w = spread(np.uint8, 250, 1, 12, 256), np.full((256, 128), 100, np.int8)
    [[got]] = run_bounded([op("MatMulInteger", fed(a), w, number(250, np.uint8))], tmp_path)
    np.testing.assert_array_equal(got, saturated(a, w, 250))
    assert (got != (a.astype(int) - 250) @ w).all()
