"""Editing any source that shapes a cached thing changes that thing's key."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import omep
from omep import hashing
from omep.compilers.embedded.build import Unit
from omep.compilers.embedded.compiler import EmbeddedCompiler
from omep.compilers.embedded.target import Target
from omep.compilers.onnx_mlir.compiler import OnnxMlirCompiler
from omep.native.cpu import host_cpu
from omep.options import Options
from omep.provider.library import shim_identity


def onnx_mlir_identity():
    installation_double = SimpleNamespace(identity="double", version="0", host_cpu=None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "omep.compilers.onnx_mlir.compiler.find_onnx_mlir", lambda *_: installation_double
        )
        return OnnxMlirCompiler(Options()).identity()


KEYS = {
    "region": (lambda: EmbeddedCompiler(Options()).identity(), "compilers/embedded graph native"),
    "onnx-mlir region": (onnx_mlir_identity, "compilers/onnx_mlir graph native"),
    "kernel": (
        lambda: Unit("gemm", Path("gemm.c")).key(Target.for_cpu(host_cpu(), {})),
        "compilers/embedded/kernels native",
    ),
    "shim": (shim_identity, "provider/shim native"),
}


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A copy of the package, which keys are taken from."""
    root = tmp_path / "omep"
    shutil.copytree(Path(omep.__file__).parent, root, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(hashing, "_ROOT", root)
    yield root
    hashing.source_digest.cache_clear()


def fresh(key):
    hashing.source_digest.cache_clear()
    return key()


@pytest.mark.parametrize("name", KEYS)
def test_every_edit_changes_the_key(sources, name):
    key, folders = KEYS[name]
    files = [p for f in folders.split() for p in (sources / f).rglob("*") if p.is_file()]
    assert sources / "native" / "region_abi.h" in files
    seen = {fresh(key)}
    for path in files:
        path.write_bytes(path.read_bytes() + b"\n")
        seen.add(fresh(key))
    assert len(seen) == len(files) + 1


def test_a_new_subfolder_counts_and_bytecode_does_not(sources):
    before = fresh(hashing.source_digest)
    (sources / "graph" / "__pycache__").mkdir()
    (sources / "graph" / "__pycache__" / "model.pyc").write_bytes(b"bytecode")
    assert fresh(hashing.source_digest) == before
    (sources / "graph" / "new").mkdir()
    (sources / "graph" / "new" / "table.inc").write_text("1")
    assert fresh(hashing.source_digest) != before
