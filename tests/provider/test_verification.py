"""The verify option. A compiler double supplies the wrong code."""

import numpy as np
import pytest

from omep.errors import OmepWarning
from omep.graph.onnx_io import from_model
from omep.provider.verification import disagreement, is_random, observing, tolerance_for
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
    ("actual", "expected", "agrees"),
    [
        ([100.001, 0.001], [100, 0], True),
        ([100, 1], [100, 0], False),
        ([np.nan, np.inf], [np.nan, np.inf], True),
        ([np.nan, 1], [1, 1], False),
        ([1, 1], [np.nan, 1], False),
        ([-np.inf], [np.inf], False),
        ([-3e38, 2], [-3e38, 1], False),
        ([], [], True),
    ],
)
def test_what_counts_as_agreement(actual, expected, agrees):
    words = disagreement([np.float32(actual)], [np.float32(expected)], 1e-3)
    assert (words is None) == agrees


def test_integers_must_be_equal():
    assert disagreement([support.int64(100000)], [support.int64(100001)], 0.2)


def test_only_a_region_that_quantises_may_round_a_byte_the_other_way():
    def agrees(operator):
        inputs = {"x": [1], "scale": []}
        region = from_model(support.model([operator], inputs, "y"))
        return not disagreement([np.uint8([101])], [np.uint8([100])], tolerance_for(region, "fp32"))

    assert agrees(node("QuantizeLinear", "x scale", "y"))
    assert not agrees(node("Cast", "x", "y", to=2))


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
