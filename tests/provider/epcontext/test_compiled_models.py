"""Models with EPContext nodes, as ONNX Runtime's own settings write them."""

import io
import json
import os
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import omep
from omep.errors import CompiledModelError
from omep.native.cpu import host_cpu
from tests import support
from tests.provider import models
from tests.provider.processes import run_python
from tests.support import node, random

FIXTURES = Path(__file__).parents[1] / "fixtures"


def write(folder, model=None, embed=True, config=(), **options):
    settings = {
        "ep.context_enable": "1",
        "ep.context_file_path": str(folder / "compiled.onnx"),
        "ep.context_embed_mode": str(int(embed)),
        **dict(config),
    }
    support.provider_session(model or models.classifier(), config=settings, **options)
    return folder / "compiled.onnx"


def trusted(model, **options):
    return support.provider_session(model, trust_compiled_model=1, on_error="fallback", **options)


def attribute(model, name):
    return next(a for a in model.graph.node[0].attribute if a.name == name)


@pytest.mark.parametrize("embed", [True, False])
def test_it_opens_in_another_folder_with_no_compiler_and_an_empty_cache(tmp_path, embed):
    (tmp_path / "here").mkdir()
    write(tmp_path / "here", embed=embed)
    folder = (tmp_path / "here").rename(tmp_path / "there")
    assert len(list(folder.iterdir())) == (1 if embed else 2)
    code = """
        import platform, subprocess, sys
        platform.system()  # On Windows this starts a process, the first time.
        sys.modules["ziglang"] = subprocess.Popen = None
        import omep, onnxruntime
        omep.enable()
        providers = [("OnnxMlirProvider", {"trust_compiled_model": 1})]
        session = onnxruntime.InferenceSession(sys.argv[1], providers=providers)
        assert "onnx" not in sys.modules
        from tests.provider import models
        models.check(session)
    """
    assert run_python(code, folder / "compiled.onnx", OMEP_CACHE_DIR=tmp_path / "cache") == ("", "")


def test_by_default_it_is_written_beside_the_model(tmp_path):
    config = {"ep.context_enable": "1"}
    support.provider_session(models.save(tmp_path), config=config, exclude_ops="Softmax")
    feed = models.feed()
    session = trusted(tmp_path / "model_ctx.onnx")
    assert session.report().compiled_nodes == 3
    support.assert_same_outputs(session.run(None, feed), models.expected(feed))


def test_ort_s_model_compiler_writes_one_too():
    omep.enable()
    settings = support.session_options()
    devices = [d for d in onnxruntime.get_ep_devices() if d.ep_name == support.PROVIDER]
    settings.add_provider_for_devices(devices, {"placement": "all", "compiler": "embedded"})
    compiler = onnxruntime.ModelCompiler(settings, models.classifier().SerializeToString(), True)
    compiled = compiler.compile_to_bytes()
    assert [n.op_type for n in onnx.load_from_string(compiled).graph.node] == ["EPContext"]
    models.check(trusted(compiled))


@pytest.mark.parametrize("embed", [True, False])
def test_regions_around_nodes_on_ort_share_weights_with_them(tmp_path, embed):
    def branch(op_type):
        return support.graph([node(op_type, "a w", op_type)], {}, {op_type: [30, 30]})

    nodes = [
        node("MatMul", "x w", "a"),
        node("If", "flag", "b", then_branch=branch("Add"), else_branch=branch("Sub")),
        node("Mul", "b w", "y"),
    ]
    model = support.model(
        nodes, {"x": [30, 30], "flag": np.bool_(True)}, "y", {"w": random(30, 30)}
    )
    session = trusted(write(tmp_path, model, embed))
    assert len(session.report().regions) == 2
    assert {n.op_type for n in session.report().left_on_ort} == {"If", "Add", "Sub"}
    feed = {"x": random(30, 30, seed=1), "flag": np.array(False)}
    wanted = support.ort_session(model).run(None, feed)
    support.assert_same_outputs(session.run(None, feed), wanted, atol=1e-4)


def test_where_the_provider_cannot_load_the_error_names_the_cause(monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "1.24.4")
    with pytest.raises(CompiledModelError, match=r"compiled ahead.*too old"):
        trusted(FIXTURES / "format-1.onnx")


def test_without_trust_nothing_is_unpacked_or_loaded(tmp_path):
    path = write(tmp_path)
    with pytest.raises(CompiledModelError, match="trust_compiled_model"):
        support.provider_session(path, on_error="fallback", cache_dir=tmp_path / "cache")
    assert not any((tmp_path / "cache").rglob("region.*"))


def test_another_cpu_gets_an_error_that_names_what_is_missing(tmp_path, monkeypatch):
    if host_cpu().arch != "x86_64":
        pytest.skip("the CPUs of this test are x86's")
    path = write(tmp_path, config={"omep.cpus": "avx2,neon"})
    monkeypatch.setenv("OMEP_CPU", "sse2")
    with pytest.raises(CompiledModelError, match=r"no code for this CPU.*avx2.* or .*aarch64"):
        trusted(path)


def flip_a_byte_of_code(model):
    context = attribute(model, "ep_cache_context")
    at = context.s.index(b"MZx" if os.name == "nt" else b"\x7fELF") + 2000
    context.s = context.s[:at] + bytes([context.s[at] ^ 1]) + context.s[at + 1 :]


def truncate(model):
    attribute(model, "ep_cache_context").s = attribute(model, "ep_cache_context").s[:999]


def shrink_a_weight(model):
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == "w")
    weight.CopyFrom(onnx.numpy_helper.from_array(random(2, 2), "w"))
    del model.graph.value_info[:]


def flip_a_bit_of_a_weight(model):
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == "table")
    weight.raw_data = weight.raw_data[:-1] + bytes([weight.raw_data[-1] ^ 1])


def retype_an_input(model):
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.INT8


def point_outside_its_folder(model):
    attribute(model, "embed_mode").i = 0
    attribute(model, "ep_cache_context").s = b"../other.omep"


DAMAGE = (
    flip_a_byte_of_code,
    flip_a_bit_of_a_weight,
    truncate,
    shrink_a_weight,
    retype_an_input,
    point_outside_its_folder,
)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_model_is_refused(tmp_path, damage):
    model = onnx.load(write(tmp_path))
    damage(model)
    with pytest.raises(CompiledModelError, match="damaged"):
        trusted(model)


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    model, data = onnx.load(write(tmp_path)), io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("index.json", json.dumps({"format": 99}))
    attribute(model, "ep_cache_context").s = data.getvalue()
    with pytest.raises(CompiledModelError, match="upgrade omep"):
        trusted(model)


def test_the_file_of_code_must_be_found(tmp_path):
    path = write(tmp_path, embed=False)
    with pytest.raises(CompiledModelError, match="open it by its path"):
        trusted(path.read_bytes())
    models.check(trusted(path.read_bytes(), config={"ep.context_file_path": str(path)}))
    next(tmp_path.glob("*.omep")).unlink()
    with pytest.raises(CompiledModelError, match="cannot read"):
        trusted(path)


@pytest.mark.parametrize("name", ["format-1.onnx", "format-1-external.onnx"])
@pytest.mark.linux
def test_what_earlier_releases_wrote_still_opens(name):
    """Each fixture is ``models.classifier`` for portable x86-64 and Arm. Never write one again."""
    if host_cpu().arch not in ("x86_64", "aarch64"):
        pytest.skip("the fixture has no code for this architecture")
    session = trusted(FIXTURES / name)
    assert session.report().compiled_nodes == 4
    weights = {
        t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(FIXTURES / name).graph.initializer
    }
    feed = models.feed(rows=9)
    scores = np.exp((weights["table"][feed["ids"]] + feed["x"]).astype(np.float64) @ weights["w"])
    wanted = (scores / scores.sum(axis=1, keepdims=True)).astype(np.float32)
    support.assert_same_outputs(session.run(None, feed), [wanted])
