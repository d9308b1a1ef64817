"""The product by Winograd's inner-product identity: its edges, its errors and its ways out."""

import numpy as np
import pytest

from omep.native.cpu import cpu_from_cpuinfo, host_cpu, named_cpu
from omep.planning.tuning import trial
from tests.compilers.embedded.expressions import Model, calls, check, fed, on_this_cpu, op
from tests.support import random

pytestmark = pytest.mark.skipif("avx2" not in host_cpu().features, reason="needs AVX2")


def crossing(proto, choice="on", **options):
    with trial((("geometry", "8x16"), ("crossed_products", choice))):
        return on_this_cpu(proto, **options)


def products(pairs, choice="on"):
    whole = Model([op("MatMul", fed(a), w) for a, w in pairs])
    assert calls(whole.results, "crossed", crossed_products="on") == len(pairs)
    return crossing(whole.proto, choice).run(None, *whole.feeds())


def errors(got, a, w):
    """Each over the sum of its terms' sizes, which bounds a plain product's error."""
    a, w = a.astype(np.float64), w.astype(np.float64)
    return abs(got - a @ w) / np.maximum(abs(a) @ abs(w), 1e-37)


@pytest.mark.parametrize("threads", [1, 3])
def test_every_edge_of_tiles_and_blocks(threads):
    results = []
    for depth, columns in [(96, 192), (128, 151), (104, 700), (1600, 107)]:
        x = fed(*((rows, depth) for rows in (0, 1, 7, 45, 46, 47, 49, 271, 541)))
        results.append(op("MatMul", x, random(depth, columns)))
        results.append(op("Relu", op("Gemm", x, random(columns, depth), random(columns), transB=1)))
    results.append(op("MatMul", op("Expand", fed((1, 96)), np.array([299, 96])), random(96, 800)))
    assert calls(results, "crossed", crossed_products="on") == len(results)
    check(results, machine=lambda proto: crossing(proto, threads=threads))


def test_pointwise_convolutions():
    x = fed((2, 144, 9, 7), (1, 144, 2, 3), (1, 144, 20, 21))
    weights = [random(144, 144, 1, 1, seed=seed) for seed in range(3)]
    first = op("Conv", x, weights[0], random(144))
    residual = op("Relu", op("Add", op("Conv", first, weights[1], random(144)), first))
    joined = op("Concat", op("Relu", op("Conv", residual, weights[2])), residual, axis=1)
    strided = op("Conv", fed((1, 128, 15, 19)), random(152, 128, 1, 1), strides=[2, 3])
    line = op("Conv", fed((2, 96, 50), (1, 96, 1)), random(200, 96, 1))
    padded = op("Conv", x, weights[0], pads=[0, 0, 1, 1])
    results = [joined, strided, line, padded]
    assert calls(results, "crossed", crossed_products="on") == 5
    check(results, machine=crossing)


def test_errors_stay_small_whatever_the_scales_of_rows_and_columns():
    a, w = random(60, 512), random(512, 96)
    rows, columns = (np.logspace(-9, 9, n, dtype=np.float32) for n in (60, 96))
    spiky = a.copy()
    spiky[:, [7, 100]] *= 300
    pairs = [(a, w), (a * rows[:, None], w * columns), (abs(a) + 3, abs(w) + 3), (spiky, w)]
    for got, plain, pair in zip(products(pairs), products(pairs, "off"), pairs, strict=True):
        assert (got != plain).mean() > 0.5, "the identity was not used"
        assert np.sqrt(np.mean(errors(got, *pair) ** 2)) < 5e-7
        assert errors(got, *pair).max() < 2e-5


def test_it_is_the_default_just_where_there_are_spare_adders():
    whole = Model([op("MatMul", fed((60, 512)), random(512, 96))])
    default, plain = (crossing(whole.proto, c).run(None, *whole.feeds()) for c in ("auto", "off"))
    assert np.array_equal(default, plain) != host_cpu().has_spare_adders


def test_inputs_that_weights_ignore_leave_no_trace():
    """As when a filter bank meets a spectrum, or features come in very different units."""
    sizes = np.logspace(8, -8, 144, dtype=np.float32)
    a, w = random(50, 144), random(144, 144)
    band = np.triu(np.tril(w, 3), -3)
    pairs = [(a * sizes, weights) for weights in (band, np.tril(w), np.eye(144, dtype=np.float32))]
    pairs.append((a * sizes, w / sizes[:, None]))
    for got, pair in zip(products(pairs), pairs, strict=True):
        assert errors(got, *pair).max() < 1e-6


def test_extreme_values_give_what_a_plain_product_gives():
    a, w = random(60, 96), random(96, 192) / 100
    a[0, 3], a[6, 4], a[12, 5], a[18, 6] = np.nan, np.inf, -np.inf, 3e38
    a[24], a[30] = 0, a[30] * 1e-25
    w[:, 9], w[:, 10] = 0, w[:, 10] * 1e-30
    faulty = w.copy()
    faulty[1, 1], faulty[2, 2] = np.inf, np.nan
    pairs = [(a, w), (a, faulty), (a, np.zeros_like(w))]
    for got, plain in zip(products(pairs), products(pairs, "off"), strict=True):
        np.testing.assert_array_equal(got[:31:6], plain[:31:6])
        np.testing.assert_array_equal(got[:, 9], plain[:, 9])
        np.testing.assert_allclose(got, plain, 0, 1e-6)


@pytest.mark.parametrize(
    ("vendor", "family", "has_them"),
    [("AuthenticAMD", 25, True), ("AuthenticAMD", 23, False), ("GenuineIntel", 25, False)],
)
def test_only_zen_3_and_later_have_spare_adders(vendor, family, has_them):
    flags = "ssse3 sse4_1 sse4_2 avx avx2 fma f16c bmi1 bmi2"
    cpu = cpu_from_cpuinfo("x86_64", f"vendor_id: {vendor}\ncpu family\t: {family}\nflags: {flags}")
    assert cpu.has_spare_adders == has_them
    assert cpu.identity == named_cpu("avx2").identity
