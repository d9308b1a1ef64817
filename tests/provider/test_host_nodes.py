import numpy as np
import pytest

import omep
from omep.provider import host_nodes
from omep.session import patch
from tests import support
from tests.provider.doubles import run, use_double
from tests.support import node

MODEL = support.model(
    [node("Add", "x w", "sum"), node("Sum", "sum big sum", "y")],
    {"x": ["n"]},
    {"y": ["n"]},
    {"w": np.float32(1.5), "big": np.float32(100)},
)


@pytest.fixture(autouse=True)
def product_in_place_of_sum(monkeypatch):
    def finder(graph, found):
        return (lambda inputs: [inputs[0] * inputs[1]]) if found.op_type == "Sum" else None

    use_double(monkeypatch)
    monkeypatch.setattr(host_nodes, "finders", [finder])


def test_a_found_node_runs_in_python_on_its_distinct_inputs():
    session = support.compiled_session(MODEL)
    assert {region.compiler for region in session.report().regions} == {"double", "torch"}
    assert run(session, 1) == [250]


def test_a_session_that_does_not_ask_gets_the_provider_for_a_rewritten_model_s_nodes(monkeypatch):
    patch.patch_onnxruntime()
    monkeypatch.setattr(patch, "model_rewriters", [lambda *_: MODEL.SerializeToString()])
    session = support.ort_session(b"not yet a model")
    assert run(session, 1) == [250]
    assert [n.op_type for n in omep.report_of(session).left_on_ort] == ["Add"]
