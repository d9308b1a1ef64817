import json
import os
from dataclasses import dataclass

import onnx
import pytest

from omep.cli.main import main
from omep.provider import plugin
from omep.session import enablement
from tests import support


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def omep(tmp_path, monkeypatch, capfd):
    """Runs the command in a folder, and with a cache, of the test's own."""
    plugin.register()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMEP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(enablement, "_own_sessions_spared", False)

    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *(text.replace(os.linesep, "\n") for text in capfd.readouterr()))

    return run


@pytest.fixture
def warm_cache(omep, shared_cache, monkeypatch):
    """The shared kernels take seconds to build."""
    monkeypatch.setenv("OMEP_CACHE_DIR", os.environ.get("OMEP_TEST_CACHE", str(shared_cache)))


@pytest.fixture
def model(tmp_path):
    nodes = [
        support.node("MatMul", "x w", "a", name="product"),
        support.node("Abs", "a", "b"),
        support.node("Sin", "b", "c", name="<script>sine</script>"),
        support.node("Neg", "c", "d"),
        support.node("Add", "d a", "y"),
    ]
    constants = {"w": support.random(16, 16)}
    built = support.model(nodes, {"x": ["batch_size", 16]}, {"y": ["batch_size", 16]}, constants)
    onnx.save(built, tmp_path / "my model.onnx")
    return tmp_path / "my model.onnx"
