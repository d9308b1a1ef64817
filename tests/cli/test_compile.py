import onnx
import pytest

from omep.native.cpu import host_cpu, named_cpu
from tests import support
from tests.provider import models

FLAGS = ("--placement", "all", "--compiler", "embedded")


def opened(path):
    return support.compiled_session(path, trust_compiled_model=1)


def files(folder):
    return {path.name for path in folder.iterdir()} - {"cache"}


def test_it_writes_one_file_with_code_for_each_cpu(omep, tmp_path, monkeypatch):
    foreign = "neon" if host_cpu().arch == "x86_64" else "avx2"
    cpus = ["--cpu", f"portable,{foreign}", "--cpu", "host"]
    outcome = omep("compile", models.save(tmp_path), "-o", "out.onnx", "--json", *cpus, *FLAGS)
    assert (outcome.status, outcome.json["files"]) == (0, ["out.onnx"])
    assert files(tmp_path) == {"model.onnx", "out.onnx"}
    assert [node.op_type for node in onnx.load("out.onnx").graph.node] == ["EPContext"]
    for name in ("host", "portable"):
        monkeypatch.setenv("OMEP_CPU", name)
        session = opened("out.onnx")
        models.check(session)
        assert session.report().regions[0].details["compiled_ahead_for"] == named_cpu(name).identity


@pytest.mark.parametrize("excluded", ["", "Gather,Add,MatMul,Softmax"])
def test_external_data_stays_external_and_is_never_overwritten(omep, tmp_path, excluded):
    onnx.save(models.classifier(), "in.onnx", save_as_external_data=True, location="x.onnx.data")
    assert omep("compile", "in.onnx", "-o", "x.onnx", *FLAGS).status == 2
    assert (
        omep("compile", "in.onnx", "-o", "out.onnx", "--exclude-ops", excluded, *FLAGS).status == 0
    )
    for name in ("in.onnx", "x.onnx.data"):
        (tmp_path / name).unlink()
    assert files(tmp_path) == {"out.onnx", "out.onnx.data"}
    models.check(opened("out.onnx"))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["model.onnx", "-o", "model.onnx"], "is an input"),
        (["missing.onnx", "-o", "out.onnx"], "no file"),
        (["notes.txt", "-o", "out.onnx"], "not an ONNX model"),
        (["model.onnx", "-o", "no/out.onnx"], "no folder"),
        (["model.onnx", "-o", "out.onnx", "--cpu", "avx3"], "Did you mean"),
    ],
)
def test_bad_input_is_one_line_and_leaves_nothing(omep, tmp_path, words, cause):
    before = models.save(tmp_path).read_bytes()
    (tmp_path / "notes.txt").write_text("no model")
    outcome = omep("compile", *words)
    assert (outcome.status, len(outcome.err.splitlines())) == (2, 1)
    assert cause in outcome.err
    assert files(tmp_path) == {"model.onnx", "notes.txt"}
    assert (tmp_path / "model.onnx").read_bytes() == before
