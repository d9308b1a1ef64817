"""The real onnx-mlir where there is one, and doubles everywhere."""

import json
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from omep.compilers.onnx_mlir.discovery import find_onnx_mlir
from omep.errors import CompilerNotFoundError
from omep.native.toolchain import compile_object
from omep.options import parse_options
from tests.compilers.onnx_mlir.doubles import om_pyrt_double

DOUBLES = Path(__file__).parent / "doubles"


def install_double(script, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, str(DOUBLES / script)])} "$@"\n')
    path.chmod(0o755)
    return path


@dataclass
class CompilerDouble:
    path: Path
    log: Path
    cache: Path

    @property
    def options(self):
        return {"compiler": "onnx-mlir", "compiler_path": str(self.path), "cache_dir": self.cache}

    def calls(self, suffix=".log"):
        log = self.log.with_suffix(suffix)
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []

    def compiles(self):
        return [arguments for arguments in self.calls() if arguments != ["--version"]]

    def add_engine(self, name):
        """Returns the folder that holds it."""
        return install_double("engine_double.py", self.log.parent / name / name).parent


@pytest.fixture(scope="session")
def double_object(tmp_path_factory):
    path = tmp_path_factory.mktemp("double") / "library_double.o"
    compile_object(DOUBLES / "library_double.c", path, ["-O1"], 60, libc=True)
    return path


@pytest.fixture
def double(double_object, tmp_path, monkeypatch):
    path = install_double("compiler_double.py", tmp_path / "bin" / "onnx-mlir")
    for name in ("OMEP_COMPILER_PATH", "OMEP_COMPILER_IMAGE", "ONNX_MLIR_FLAGS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("DOUBLE_LOG", str(tmp_path / "calls.log"))
    monkeypatch.setenv("DOUBLE_OBJECT", str(double_object))
    monkeypatch.setenv("DOUBLE_IMAGE", str(path.parent))
    return CompilerDouble(path, tmp_path / "calls.log", tmp_path / "cache")


@pytest.fixture
def doubles(double, monkeypatch):
    """Options under which ONNX Runtime runs each stage, behind omep's guards."""
    monkeypatch.setitem(sys.modules, "om_pyrt", om_pyrt_double)
    return {**double.options, "runtime": "om_pyrt", "kernels": "onnx-mlir"}


@pytest.fixture
def real():
    try:
        find_onnx_mlir(parse_options({}))
    except CompilerNotFoundError:
        pytest.skip("there is no onnx-mlir on PATH, and OMEP_COMPILER_PATH names none")
    return {"compiler": "onnx-mlir"}


@pytest.fixture
def real_alone(real):
    return {**real, "kernels": "onnx-mlir"}


@pytest.fixture
def real_om_pyrt(real):
    pytest.importorskip("om_pyrt", reason="om_pyrt is not installed")
    return {**real, "runtime": "om_pyrt"}


def _routes(*real):
    return [*(pytest.param(name, marks=pytest.mark.onnx_mlir) for name in real), "doubles"]


@pytest.fixture(params=_routes("real", "real_om_pyrt"))
def calling_route(request, monkeypatch):
    """As ``route``, but each calls omep's kernels."""
    monkeypatch.setenv("_OMEP_GUARD_PAGES", "end")
    return request.getfixturevalue(request.param) | {"kernels": "omep"}


@pytest.fixture(params=_routes("real", "real_alone", "real_om_pyrt"))
def route(request, monkeypatch):
    """Provider options for each way of running a region. Reading past an input crashes."""
    monkeypatch.setenv("_OMEP_GUARD_PAGES", "end")
    return request.getfixturevalue(request.param)
