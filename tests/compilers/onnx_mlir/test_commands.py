"""The commands that use the real onnx-mlir."""

import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from tests.support import assert_same_outputs, compiled_session, model, node, ort_session, random

pytestmark = [pytest.mark.onnx_mlir, pytest.mark.usefixtures("real")]


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert done.returncode == 0, done.stdout + done.stderr
    return " ".join(done.stdout.split())


def test_doctor_shows_the_version_and_compiles_a_probe():
    row = python("-m", "omep", "doctor").partition("onnx-mlir ok")[2].partition("om_pyrt")[0]
    assert "onnx-mlir version" in row
    assert "compiled a probe" in row


def test_the_table_can_be_rechecked():
    output = python("tools/check_onnx_mlir.py", "--op=Gemm", "--per-operator=2")
    assert "5 of 5 variants agree" in output


def test_a_model_compiled_ahead_runs_without_the_compiler(tmp_path, monkeypatch):
    nodes = [node("MatMul", "x w", "h"), node("ArgMax", "h", "best"), node("Gather", "h best", "y")]
    source, feed = model(nodes, {"x": ["n", 3]}, "y", {"w": random(3, 40)}), {"x": random(5, 3)}
    onnx.save(source, tmp_path / "model.onnx")
    arguments = [tmp_path / "model.onnx", "-o", tmp_path / "ahead.onnx", "--compiler=onnx-mlir"]
    python("-m", "omep", "compile", *arguments)
    monkeypatch.delenv("OMEP_COMPILER_PATH", raising=False)
    monkeypatch.setenv("PATH", "")
    options = {"trust_compiled_model": 1, "cache_dir": tmp_path / "other"}
    session = compiled_session(tmp_path / "ahead.onnx", **options)
    assert [region.compiler for region in session.report().regions] == ["onnx-mlir"]
    assert session.report().regions[0].details["called_nodes"] == {"MatMul": 1}
    assert_same_outputs(session.run(None, feed), ort_session(source).run(None, feed))
