"""MiniLM and ResNet-50 on the real compiler."""

import os
from pathlib import Path

import numpy as np
import pytest

from benchmarks.models import ROWS, obtain
from tests.support import compiled_session, ort_session

pytestmark = pytest.mark.onnx_mlir


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Path(os.environ.get("OMEP_MODELS") or tmp_path_factory.mktemp("models"))


@pytest.mark.parametrize("route", ["real", "real_alone", "real_om_pyrt"], indirect=True)
@pytest.mark.parametrize("rows", ["minilm minilm-short", "resnet50"])
def test_the_whole_model_gives_orts_answers(route, folder, rows):
    rows = [ROWS[name] for name in rows.split()]
    try:
        path = obtain(rows[0].model, folder)
    except Exception as error:
        pytest.skip(f"the model cannot be fetched: {error}")
    session, reference = compiled_session(path, compile_timeout=1800, **route), ort_session(path)
    assert [region.compiler for region in session.report().regions] == ["onnx-mlir"]
    for feed in (row.feeds() for row in rows):
        for got, wanted in zip(session.run(None, feed), reference.run(None, feed), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4 * np.abs(wanted).max())
