"""Convolutions with ``precision=bf16``, on a test double of the dot-product instruction."""

import numpy as np
import pytest

from omep.planning.tuning import trial
from tests.compilers.embedded.doubles import bf16_double
from tests.compilers.embedded.image_cases import Cases, conv
from tests.support import compiled_session, integers, ort_session, random


def to_bf16(x):
    bits = x.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


def bf16_session(cases, folder, geometry="8x16"):
    """With the IR that it runs."""
    with trial((("geometry", geometry), ("amx", "off"))), bf16_double():
        options = {"precision": "bf16", "winograd": "off", "dump_dir": folder}
        session = compiled_session(cases.model(), optimize=False, **options)
    return session, max(folder.rglob("*.ir")).read_text().partition("run:")[2]


@pytest.mark.parametrize("geometry", ["8x16", "16x32"])
def test_inputs_and_filters_are_rounded_and_summed_in_float32(geometry, tmp_path):
    cases = Cases()
    x = cases.channels_last(2, 67, 9, 11, dynamic=True)
    conv(cases, x, 70, 67, 1, 1)
    conv(cases, x, 64, 67, 3, 3, strides=[2, 1], pads=[1, 0, 2, 1], dilations=[1, 2], bias=False)
    cases.add("Relu", conv(cases, cases.channels_last(1, 32, 50), 48, 32, 5, checked=False))
    session, run = bf16_session(cases, tmp_path, geometry)
    assert run.count("call bf16_gemm") == 3
    cases.constants = {name: to_bf16(w) if w.ndim > 1 else w for name, w in cases.constants.items()}
    rounded = {name: to_bf16(x) for name, x in cases.examples.items()}
    wanted = ort_session(cases.model()).run(None, rounded)
    for ours, theirs in zip(session.run(None, cases.examples), wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 2e-4, strict=True)


def test_finite_inputs_stay_finite_and_others_do_not(tmp_path):
    cases = Cases()
    x = cases.channels_last(1, 32, 1, 4)
    cases.add("Conv", x, cases.constant(np.abs(random(64, 32, 1, 1)) / 100))
    (feed,) = cases.examples.values()
    largest = np.finfo(np.float32).max
    feed[0, 0, :, 5] = largest, -largest, np.inf, np.nan
    session, run = bf16_session(cases, tmp_path)
    assert "call bf16_gemm" in run
    got, wanted = (s.run(None, cases.examples)[0] for s in (session, ort_session(cases.model())))
    assert np.isfinite(got[..., :2]).all()
    np.testing.assert_allclose(got, wanted, 2e-2)


def test_integer_depthwise_and_narrow_layers_are_left_as_they_are(tmp_path):
    cases = Cases()
    x, scale = cases.channels_last(1, 32, 6, 6), cases.constant(np.float32(0.05))
    weights = cases.constant(integers(np.int8, 64, 32, 3, 3, bits=7))
    real = cases.apply("DequantizeLinear", cases.apply("QuantizeLinear", x, scale), scale)
    for source in (real, x):
        cases.add("Conv", source, cases.apply("DequantizeLinear", weights, scale))
    conv(cases, x, 32, 1, 3, 3, group=32)
    conv(cases, x, 8, 32, 3, 3)
    session, run = bf16_session(cases, tmp_path)
    assert "bf16" not in run
    cases.compare((session, ort_session(cases.model(), optimize=False)))
