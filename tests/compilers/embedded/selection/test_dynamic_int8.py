"""``precision=int8``."""

import numpy as np
import pytest

from omep.errors import OmepWarning
from omep.native.cpu import host_cpu
from omep.planning.tuning import trial
from tests.compilers.embedded.expressions import INF, NAN, Model, check, fed, on_this_cpu, op
from tests.support import ort_session, random

needs_avx2 = pytest.mark.skipif("avx2" not in host_cpu().features, reason="int8 is for x86")


def in_int8(results, folder, kernels):
    whole = Model(results)
    session = on_this_cpu(whole.proto, precision="int8", dump_dir=folder)
    assert max(folder.glob("*/*.ir")).read_text().count("call nbits_int8_gemm") == kernels
    return whole, session


@needs_avx2
@pytest.mark.parametrize(
    ("geometry", "depths"), [("8x16", (64, 128, 3300)), ("16x32", (70, 96, 160))]
)
def test_layers_err_by_about_a_step(geometry, depths, tmp_path):
    results = []
    for k, n in zip(depths, (48, 217, 50), strict=True):
        a = fed(*((m, k) for m in (1, 2, 7, 13, 40)))
        results.append(op("Relu", op("Gemm", a, random(k, n), random(n))))
    images = fed((1, 70, 9, 8), (2, 70, 3, 5))
    for taps, stride, pad in [(1, 1, 0), (1, 2, 0), (3, 2, 1)]:
        attributes = {"strides": [stride] * 2, "pads": [pad] * 4}
        conv = op("Conv", images, random(50, 70, taps, taps), random(50) * 9, **attributes)
        results.append(op("Relu", conv))
    with trial((("geometry", geometry),)):
        whole, session = in_int8(results, tmp_path, len(results))
    reference = ort_session(whole.proto)
    for feed in whole.feeds():
        for got, wanted in zip(session.run(None, feed), reference.run(None, feed), strict=True):
            assert 0 < np.linalg.norm(got - wanted) < 0.02 * np.linalg.norm(wanted)


@needs_avx2
def test_rows_are_independent_and_extremes_neither_saturate_nor_overflow(tmp_path):
    weights = np.sign(random(128, 48)) / 1024
    weights[:, :2] = 1 / 1024, -1 / 1024
    a = random(9, 128)
    a[0], a[1], a[2], a[3, :2], a[4] = 1, -1, 0, (3e38, -3e38), 1e-44
    spoiled = a.copy()
    spoiled[5, 7], spoiled[6, 9], spoiled[7, 0] = NAN, -NAN, INF
    whole, session = in_int8([op("MatMul", fed(a, spoiled), weights)], tmp_path, 1)
    clean, other = (session.run(None, feed)[0] for feed in whole.feeds())
    wanted = a.astype(float) @ weights
    assert (abs(clean - wanted) <= 0.03 * abs(wanted).max(1, keepdims=True) + 1e-40).all()
    assert not np.isfinite(other[5:8]).any()
    np.testing.assert_array_equal(other[[0, 1, 2, 3, 4, 8]], clean[[0, 1, 2, 3, 4, 8]])


@needs_avx2
def test_small_layers_and_run_time_weights_stay_in_float32():
    a = fed((5, 64))
    check([op("MatMul", a, random(64, 8)), op("MatMul", a, fed((64, 64)))], precision="int8")


def test_without_avx2_it_says_so_and_runs_float32(monkeypatch):
    monkeypatch.setenv("OMEP_CPU", "portable")
    with pytest.warns(OmepWarning, match="precision=int8 needs a CPU with AVX2"):
        check([op("MatMul", fed((5, 64)), random(64, 64))], precision="int8")
