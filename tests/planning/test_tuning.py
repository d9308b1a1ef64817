"""Tuning results that earlier releases stored."""

import json
import platform
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import omep
from omep.native.cache import open_cache
from tests import support
from tests.provider import models
from tests.support import node

#: Release 0.1 wrote it, with the choices crossed_products=off and gemm_block_kib=96.
RECORD = Path(__file__).parent / "fixtures" / "tuning-format-1.json"


def with_types_that_were_unknown():
    nodes = [
        node("DequantizeLinear", "q s", "w"),
        node("MatMul", "x w", "a"),
        node("Cast", "a", "h", to=onnx.TensorProto.BFLOAT16),
        node("Cast", "h", "b", to=onnx.TensorProto.FLOAT),
        node("Tanh", "b", "y"),
    ]
    model = support.model(nodes, {"x": ["n", 16]}, {"y": ["n", 8]}, {"s": np.float32(0.5)}, 21)
    weights = onnx.helper.make_tensor("q", onnx.TensorProto.INT4, [16, 8], bytes(range(64)), True)
    model.graph.initializer.append(weights)
    return model


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the result is for an x86 CPU")
@pytest.mark.parametrize(
    ("model", "key"),
    [
        (models.classifier, "17b08e1ebd3843f21d277c05e2e3e7afd2e892af"),
        (with_types_that_were_unknown, "13d55009026d0d2c7f3736166f604d650a188275"),
    ],
)
def test_a_result_of_release_0_1_applies_but_for_choices_that_are_gone(monkeypatch, model, key):
    """The keys are that release's own. Never compute them again."""
    (result,) = json.loads(RECORD.read_bytes())["value"]["cpus"].values()
    monkeypatch.setattr(onnxruntime, "__version__", result["basis"]["ONNX Runtime"])
    monkeypatch.setenv("OMEP_CPU", "sse2")
    slot = open_cache(None).root / "tuning" / key
    slot.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(RECORD, slot / "record.json")
    (slot / "record.json").chmod(0o600)
    try:
        report = omep.InferenceSession(model().SerializeToString()).report()
        assert (slot / "record.json").read_bytes() == RECORD.read_bytes()
    finally:
        shutil.rmtree(slot)
    applied = "compiler=embedded, placement=all, gemm_block_kib=96"
    assert report.notes[0] == f"Tuned by `omep tune`: {applied}."
    assert report.regions
