"""The output of `omep library`, in stock ONNX Runtime. Unless a test says so, no node may fall
back to the CPU's provider, which could not run an EPContext node anyway."""

import random as python_random
import re

import numpy as np
import onnx
import pytest

from omep.compilers.onnx_mlir.discovery import find_onnx_mlir
from omep.errors import CompilerNotFoundError
from omep.native.cpu import host_cpu
from omep.native.platform.targets import Platform
from omep.options import parse_options
from tests import support
from tests.provider import models
from tests.provider.epcontext import test_compiled_models as saved
from tests.provider.standalone import doubles
from tests.support import node, random

COMPATIBILITY_KEY = "ep_compatibility_info.OnnxMlirProvider"

pytestmark = pytest.mark.linux


def assert_answers(result, model, feeds, **tolerances):
    assert not result.error
    reference = support.ort_session(model)
    for outputs, feed in zip(result.outputs, feeds, strict=True):
        support.assert_same_outputs(outputs, reference.run(None, feed), **tolerances)


def test_it_runs_a_compiled_model_from_a_file_or_from_bytes(stock, classifier):
    feeds = [models.feed(rows) for rows in (3, 40)]
    for model in (classifier, classifier.read_bytes()):
        result = stock("run", model, *feeds)
        assert_answers(result, models.classifier(), feeds)
        assert f"the embedded compiler's code for {host_cpu().identity}," in result.log
        assert "[W:" not in result.log


def test_a_bad_input_is_an_error(stock, classifier):
    feed = {**models.feed(), "ids": support.int64(0, 1, 20)}
    assert "INVALID_ARGUMENT" in stock("run", classifier, feed).error


@pytest.mark.parametrize("name", ["format-1.onnx", "format-1-external.onnx"])
def test_it_runs_what_the_first_release_wrote(stock, name):
    if host_cpu().arch not in ("x86_64", "aarch64"):
        pytest.skip("the fixture has no code for this architecture")
    original = models.classifier()
    del original.graph.initializer[:]
    original.graph.initializer.extend(onnx.load(saved.FIXTURES / name).graph.initializer)
    feed = models.feed(rows=9)
    assert_answers(stock("run", saved.FIXTURES / name, feed), original, [feed])


def test_it_finds_code_in_a_file_beside_the_model(stock, tmp_path):
    (folder := tmp_path / "模型 a").mkdir()
    path, feed = saved.write(folder, embed=False, exclude_ops="Add"), models.feed()
    result = stock("run", path, feed, fallback=True)
    assert_answers(result, models.classifier(), [feed])
    assert re.findall(r"(region\d) runs", result.log) == ["region0", "region1"]
    assert "open it by its path" in stock("run", path.read_bytes(), fallback=True).error
    config = {"ep.context_file_path": str(path)}
    assert not stock("run", path.read_bytes(), feed, config=config, fallback=True).error
    next(folder.glob("*.omep")).unlink()
    assert "cannot read" in stock("run", path, fallback=True).error


@pytest.mark.parametrize("weights", ["--external-data", "--no-external-data"])
def test_regions_in_bodies_read_the_weights_around_them(stock, compile_ahead, tmp_path, weights):
    def branch(op_type, seed):
        nodes = [node(op_type, "x w", "inner"), node("Mul", "inner own", "result")]
        return support.graph(nodes, {}, {"result": [30, 30]}, {"own": random(30, 30, seed=seed)})

    choice = node("If", "flag", "y", then_branch=branch("Add", 1), else_branch=branch("Sub", 2))
    inputs = {"x": [30, 30], "flag": np.bool_(True)}
    model = support.model([choice], inputs, {"y": [30, 30]}, {"w": random(30, 30)})
    onnx.save(model, tmp_path / "in.onnx")
    path = compile_ahead(tmp_path / "in.onnx", tmp_path / "out.onnx", weights)
    feeds = [{"x": random(30, 30, seed=3), "flag": np.array(flag)} for flag in (True, False)]
    result = stock("run", path, *feeds, fallback=True)
    assert_answers(result, model, feeds)
    assert result.log.count("embedded compiler's code") == 2
    assert "holds no compiled code" not in result.log


def test_a_large_table_stays_in_its_file(stock, compile_ahead, tmp_path):
    nodes, feed = [node("Gather", "table ids", "y")], {"ids": support.int64(1023, 5)}
    model = support.model(nodes, feed, {"y": [2, 257]}, {"table": random(1024, 257)})
    onnx.save(model, tmp_path / "in.onnx")
    path = compile_ahead(tmp_path / "in.onnx", tmp_path / "out.onnx", "--external-data")
    result = stock("run", path, feed)
    assert_answers(result, model, [feed])
    assert f"{path}.data" in result.maps
    assert f"{path}.data" not in stock("held")[2]


def test_it_needs_trust(stock, tmp_path):
    model, before = doubles.model_of(doubles.region(tmp_path, 11)), stock("held")[0]
    for options in ({}, {"trust_compiled_model": "0"}, {"trust_compiled_modle": "1"}):
        result = stock("run", model, options=options)
        assert "set the provider option trust_compiled_model=1" in result.error
    assert "trust_compiled_modle has no effect" in result.log
    assert "must be 0 or 1" in stock("run", model, options={"trust_compiled_model": "yes"}).error
    assert stock("held")[0] == before
    assert not stock("run", model, options={"trust_compiled_model": "True"}).error
    assert stock("held")[0] > before


def test_with_a_plain_model_it_claims_nothing_and_says_why_once(stock):
    model, feed = models.classifier(), models.feed()
    result = stock("run", model.SerializeToString(), feed, options={}, fallback=True)
    assert_answers(result, model, [feed])
    assert len(re.findall(r"\[W:.*holds no compiled code.*`omep compile`", result.log)) == 1


def test_it_picks_the_best_code_that_the_cpu_runs(stock, tmp_path):
    host = host_cpu()
    if not host.features:
        pytest.skip("this CPU has only portable code")
    codes = [host.arch, f"{host.identity}+future", host.identity, "vax"]
    variants = {cpu: doubles.region(tmp_path, index) for index, cpu in enumerate(codes)}
    assert stock("run", doubles.model_of(variants=variants), doubles.FEED).outputs[0][0][1] == 2
    unfit = doubles.model_of(variants={cpu: variants[cpu] for cpu in codes[1::2]})
    assert "no code for this CPU: it needs future or vax." in stock("run", unfit).error


def test_regions_are_told_the_size_of_the_pool(stock, tmp_path):
    model = doubles.model_of(doubles.region(tmp_path, 0))
    for threads in (1, 5):
        assert stock("run", model, doubles.FEED, threads=threads).outputs[0][0][0] == threads


def test_companions_load_from_memory_once_and_never_mix(stock, tmp_path):
    """The process has no temporary folder, and the two models' files have the same names."""
    built = {n: doubles.model_of(doubles.region_with_companions(tmp_path, n)) for n in (7, 8)}
    counts = []
    for number in (7, 8, 7, 8):
        assert stock("run", built[number], doubles.FEED).outputs[0][0][1] == number
        counts.append(stock("held")[:2])
    assert counts[0] < counts[1] == counts[3]
    stock("register_again")
    assert stock("run", built[8], doubles.FEED).outputs[0][0][1] == 8


@pytest.mark.onnx_mlir
def test_it_runs_the_code_of_the_real_onnx_mlir(stock, command, tmp_path):
    try:
        find_onnx_mlir(parse_options({}))
    except CompilerNotFoundError:
        pytest.skip("needs onnx-mlir")
    path, feed = tmp_path / "out.onnx", models.feed()
    command(
        "compile", models.save(tmp_path), "-o", path, "--compiler=onnx-mlir", "--on-error=raise"
    )
    result = stock("run", path, feed)
    assert_answers(result, models.classifier(), [feed])
    assert "the onnx-mlir compiler's code" in result.log


def test_code_that_cannot_be_called_is_an_error(stock, tmp_path):
    cases = {
        "needs a newer omep (its ABI is 99)": doubles.region(tmp_path, 0, abi=99),
        "cannot load region.so": {"region.so": b"no library"},
        "is no region's library": doubles.build(tmp_path, "region.so", "int other;"),
        "undefined symbol: companion": doubles.region(tmp_path, "companion()"),
    }
    for words, files in cases.items():
        assert words in stock("run", doubles.model_of(files)).error


def drop_an_input(model):
    model.graph.node[0].input[0] = ""


def drop_the_code(model):
    model.graph.node[0].attribute.remove(saved.attribute(model, "ep_cache_context"))


@pytest.mark.parametrize("damage", [*saved.DAMAGE, drop_an_input, drop_the_code])
def test_a_damaged_model_is_refused(stock, classifier, damage):
    damage(model := onnx.load(classifier))
    assert "the compiled model is damaged" in stock("run", model.SerializeToString()).error


def test_no_damage_to_a_model_crashes_the_process(stock, classifier):
    """The damage is to the graph around the code, which test_fuzzing.py does not reach."""
    model, chance = onnx.load(classifier), python_random.Random(0)
    saved.attribute(model, "notes").s = b""
    whole = model.SerializeToString()
    blobs = [saved.attribute(model, "ep_cache_context").s]
    blobs += [tensor.raw_data for tensor in model.graph.initializer]
    spans = [range(start := whole.index(blob), start + len(blob)) for blob in blobs]
    places = sorted(set(range(len(whole))).difference(*spans))
    errors = []
    for place in chance.sample(places, 300):
        data = bytearray(whole)
        data[place] ^= 1 << chance.randrange(8)
        errors.append(stock("run", bytes(data), models.feed()).error)
    assert "" in errors
    assert any("damaged" in error for error in errors)


def test_a_weight_that_the_session_replaces_is_not_ignored(stock, classifier):
    replaced = {"w": random(models.WIDTH, 10, seed=9)}
    assert "'w' was a constant float32[48, 10]" in stock("run", classifier, replaced=replaced).error


def test_both_writers_record_compatibility(stock, classifier, tmp_path):
    for path in (classifier, saved.write(tmp_path)):
        info = {entry.key: entry.value for entry in onnx.load(path).metadata_props}[
            COMPATIBILITY_KEY
        ]
        assert info == f"format=1;abi=2;code=linux-{host_cpu().identity}"
        assert stock("judge", info).verdict == "EP_SUPPORTED_OPTIMAL"


@pytest.mark.parametrize(
    ("info", "cause"),
    [
        ("format=3;abi=2;code={host}", "upgrade omep"),
        ("format=1;abi=9;code={host}", "newer omep"),
        ("format=2;abi=2;code=windows-x86_64,{host}+future", "windows-x86_64 or future"),
        ("nonsense", "damaged"),
    ],
)
def test_an_unsupported_model_is_known_by_its_string(stock, info, cause):
    result = stock("judge", info.format(host=Platform.host().name))
    assert (result.verdict, cause in result.log) == ("EP_UNSUPPORTED", True)


def test_code_for_a_lesser_cpu_prefers_recompilation(stock):
    if not {"avx2", "dotprod"} & host_cpu().features:
        pytest.skip("this CPU has only portable code")
    info = f"later=field;format=1;abi=1;code={Platform.host().name}"
    assert stock("judge", info).verdict == "EP_SUPPORTED_PREFER_RECOMPILATION"
