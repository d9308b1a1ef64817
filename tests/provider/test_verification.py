"""The verify option. A compiler double supplies the wrong code."""

import numpy as np
import pytest

from omep.errors import OmepWarning
from omep.graph.onnx_io import from_model
from omep.provider.verification import is_random, observing
from tests import support
from tests.provider.doubles import run, scripted_session
from tests.support import node

WRONG_FOR_SEVEN = "if (x[0] == 7) y[0] = 0;"


@pytest.mark.parametrize(
    "fault", [WRONG_FOR_SEVEN, 'if (x[0] == 7) return rt->fail(rt, OMEP_FAIL, "bug");']
)
def test_a_region_that_disagrees_goes_back_to_ort_with_one_warning(monkeypatch, fault):
    session = scripted_session(monkeypatch, run=fault, verify=2)
    assert run(session, 1) == [2.5]
    with pytest.warns(OmepWarning, match="disagrees") as warned:
        assert [run(session, 7) for _ in range(5)] == [[8.5]] * 5
    assert len(warned) == 1
    report = session.report()
    assert not report.regions
    assert "disagrees" in report.left_on_ort[0].reason


@pytest.mark.filterwarnings("error")
def test_after_its_first_runs_a_region_is_trusted(monkeypatch):
    session = scripted_session(monkeypatch, run=WRONG_FOR_SEVEN, verify=2)
    assert [run(session, x) for x in (1, 2, 7)] == [[2.5], [3.5], [0]]
    assert session.report().regions


def test_a_host_call_is_checked_too(monkeypatch):
    session = scripted_session(monkeypatch, host_call=lambda inputs: [inputs[0][:1]], verify=1)
    with pytest.warns(OmepWarning, match=r"is float32\[1\], not float32\[2\]"):
        assert run(session, 1, 2) == [2.5, 3.5]


@pytest.mark.parametrize(
    ("operator", "random"),
    [
        (node("RandomUniformLike", "x", "y"), True),
        (node("Dropout", "x ratio on", "y"), True),
        (node("Dropout", "x ratio off", "y"), False),
        (node("Dropout", "x", "y"), False),
    ],
)
def test_random_regions_are_known(operator, random):
    constants = {"ratio": np.float32(0.5), "on": np.bool_(True), "off": np.bool_(False)}
    model = support.model([operator], {"x": [4]}, {"y": [4]}, constants)
    assert is_random(from_model(model)) == random


@pytest.mark.filterwarnings("error")
def test_an_observer_hears_of_each_comparison_in_place_of_a_warning(monkeypatch):
    heard = []
    with observing(lambda *facts: heard.append(facts)):
        session = scripted_session(monkeypatch, run=WRONG_FOR_SEVEN, verify=5)
    assert [run(session, 7), run(session, 1)] == [[8.5], [2.5]]
    facts = [(g.constants["w"], inputs["x"][0], bool(words)) for g, inputs, words in heard]
    assert facts == [(1.5, 7, True), (1.5, 1, False)]


@pytest.mark.filterwarnings("error")
def test_the_reference_follows_the_sessions_arithmetic():
    """Without VNNI, ORT's sums of such bytes saturate unless the session asks for precision."""
    x, weights = np.full((4, 64), 255, np.uint8), np.full((64, 32), 127, np.int8)
    model = support.model([node("MatMulInteger", "x w", "y")], {"x": x}, "y", {"w": weights})
    config = {"session.x64quantprecision": "1"}
    with observing(lambda *_: None):
        session = support.compiled_session(model, config=config, verify=1)
    assert (session.run(None, {"x": x})[0] == 64 * 255 * 127).all()
