import json

import numpy as np
import onnx
import pytest

from omep.errors import CompiledModelError
from omep.native.cpu import host_cpu, named_cpu
from omep.native.platform.targets import Platform
from tests import support
from tests.provider import models
from tests.session.genai_folder import write_folder
from tests.support import node, random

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
    assert [n.op_type for n in onnx.load("out.onnx").graph.node] == ["EPContext"]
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
    session = support.provider_session("out.onnx", trust_compiled_model=1)
    models.check(session)
    assert ("compiled_ahead_for" in session.report().regions[0].details) == (not excluded)


def test_external_data_can_be_brought_inside(omep, tmp_path):
    onnx.save(models.classifier(), "in.onnx", save_as_external_data=True, location="in.data")
    assert omep("compile", "in.onnx", "-o", "out.onnx", "--no-external-data", *FLAGS).status == 0
    models.check(opened((tmp_path / "out.onnx").read_bytes()))


@pytest.mark.parametrize("weights", ["--external-data", "--no-external-data"])
def test_bodies_are_compiled_even_where_their_names_are_alike(omep, weights):
    def branch(op_type, seed):
        nodes = [node(op_type, "a w", "inner"), node("Mul", "inner own", "result")]
        return support.graph(nodes, {}, {"result": [30, 30]}, {"own": random(30, 30, seed=seed)})

    nodes = [
        node("Mul", "x half", "a"),
        node("If", "flag", "b", then_branch=branch("Add", 1), else_branch=branch("Sub", 2)),
        node("Sub", "b a", "y"),
    ]
    constants = {"w": random(30, 30), "half": np.float32(0.5)}
    model = support.model(
        nodes, {"x": [30, 30], "flag": np.bool_(True)}, {"y": [30, 30]}, constants
    )
    onnx.save(model, "in.onnx")
    assert omep("compile", "in.onnx", "-o", "out.onnx", weights, *FLAGS).status == 0
    onnx.checker.check_model("out.onnx")
    session = support.compiled_session("out.onnx", left="If", trust_compiled_model=1)
    assert ["compiled_ahead_for" in r.details for r in session.report().regions] == [True] * 4
    for flag in (True, False):
        feed = {"x": random(30, 30, seed=3), "flag": np.array(flag)}
        support.assert_same_outputs(
            session.run(None, feed), support.ort_session(model).run(None, feed)
        )


@pytest.mark.parametrize("size", [33, 4097])
def test_four_bit_weights_are_saved_as_bytes(omep, tmp_path, size):
    """The larger goes to the file of external data."""
    nodes = [node("DequantizeLinear", "nibbles scale", "bias"), node("Add", "x bias", "y")]
    model = support.model(nodes, {"x": [size]}, {"y": [size]}, {"scale": np.float32(0.5)}, opset=21)
    values = [i % 13 for i in range(size)]
    model.graph.initializer.append(
        onnx.helper.make_tensor("nibbles", onnx.TensorProto.UINT4, [size], values)
    )
    onnx.save(model, "in.onnx")
    assert omep("compile", "in.onnx", "-o", "out.onnx", "--external-data", *FLAGS).status == 0
    feed = {"x": random(size)}
    wanted = support.ort_session(model).run(None, feed)
    support.assert_same_outputs(opened("out.onnx").run(None, feed), wanted)
    with pytest.raises(CompiledModelError, match="cannot save the uint4 weight 'nibbles'"):
        support.provider_session(tmp_path / "in.onnx", config={"ep.context_enable": "1"})


def test_each_target_has_code_for_its_own_cpus(omep):
    foreign = "windows-x86_64" if Platform.host().system != "windows" else "linux-x86_64"
    onnx.save(support.model([node("Neg", "x", "y")], {"x": [2]}, {"y": [2]}), "in.onnx")
    flags = "--target", foreign, "--cpu", "portable", "--on-error", "raise", *FLAGS
    both = omep("compile", "in.onnx", "-o", "both.onnx", "--target", "host", "--json", *flags)
    assert both.json["targets"] == [Platform.host().name, foreign]
    assert opened("both.onnx").run(None, {"x": np.float32([1, 2])})[0].tolist() == [-1, -2]
    # Release 0.1 would take any code for Linux's, unless the format stops it.
    (context,) = (
        a.s for a in onnx.load("both.onnx").graph.node[0].attribute if "context" in a.name
    )
    assert b'"format": 2' in context
    assert omep("compile", "in.onnx", "-o", "one.onnx", *flags).status == 0
    with pytest.raises(CompiledModelError, match=f"it needs {foreign}"):
        opened("one.onnx")


def test_a_folder_of_genai_becomes_a_folder_and_replaces_nothing(omep, tmp_path):
    (source := tmp_path / "in").mkdir()
    (write_folder(source) / "tokenizer.json").write_text("{}")
    before = {path: path.read_bytes() for path in source.iterdir()}
    assert omep("compile", source, "-o", "out", *FLAGS).status == 0
    names = {"genai_config.json", "model.onnx", "model.onnx.data", "tokenizer.json"}
    assert files(tmp_path / "out") == names
    decoder = json.loads((tmp_path / "out" / "genai_config.json").read_text())["model"]["decoder"]
    assert decoder["session_options"] == {"provider_options": [{support.PROVIDER: {}}]}
    assert opened("out/model.onnx").report().regions
    for output, cause in (("out", "exists already"), ("in", "exists already"), ("in/x", "inside")):
        outcome = omep("compile", source, "-o", output, *FLAGS)
        assert (outcome.status, cause in outcome.err) == (2, True)
    assert {path: path.read_bytes() for path in source.iterdir()} == before
    assert files(tmp_path) == {"in", "out"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["model.onnx", "-o", "model.onnx"], "is an input"),
        (["missing.onnx", "-o", "out.onnx"], "no file"),
        (["notes.txt", "-o", "out.onnx"], "not an ONNX model"),
        (["model.onnx", "-o", "no/out.onnx"], "no folder"),
        (["model.onnx", "-o", "out.onnx", "--cpu", "avx3"], "Did you mean"),
        (["model.onnx", "-o", "out.onnx", "--target", "beos-x86_64"], "No target is named"),
        (["model.onnx", "-o", "out.onnx", "--target=macos-arm64", "--cpu=avx2"], "is no CPU of"),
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
