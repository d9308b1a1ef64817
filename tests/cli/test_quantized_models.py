"""`bench` and `verify` on models that round: a real one passes, and a planted fault does not."""

import onnx
import pytest

from omep.analysis.models import resolve_model
from omep.errors import InputError
from tests import support
from tests.comparison.test_rounding import dynamic, four_bit, stack
from tests.planning.doubles import use_double

MINILM = "hf:Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx"


def test_quantized_minilm_passes_at_batch_8(omep, warm_cache):
    try:
        resolve_model(MINILM)
    except InputError as error:
        pytest.skip(str(error))
    flags = (MINILM, "--dim", "batch_size=8", "--placement", "all", "--threads", 1, "--json")
    outcome = omep("verify", *flags)
    assert (outcome.status, outcome.json["mismatches"]) == (0, [])
    assert outcome.json["compared"] > 0
    assert omep("bench", *flags, "--seconds", 0.01).json["answers_agree"]


@pytest.mark.parametrize("layer", [dynamic, four_bit])
def test_a_fault_in_the_middle_of_a_model_that_rounds_is_found(omep, monkeypatch, layer):
    def with_activation(i):
        nodes, constants = layer(i)
        if i == 3:
            nodes[0].input[0] = "soft"
            nodes.insert(0, support.node("Tanh", "x3", "soft"))
        return nodes, constants

    model = stack(with_activation, 6)
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data")
    double = use_double(monkeypatch)
    flags = ("m.onnx", "--dim", "n=48", "--threads", 1, "--json")
    assert omep("verify", *flags).status == omep("bench", *flags, "--seconds", 0.01).status == 0
    double.mistakes = {"Tanh": "Sin"}
    assert [one["op_type"] for one in omep("verify", *flags).json["mismatches"]] == ["Tanh"]
    outcome = omep("bench", *flags[:-1], "--seconds", 0.01)
    assert (outcome.status, "more than its roundings explain" in outcome.out) == (1, True)
