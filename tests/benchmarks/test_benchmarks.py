"""The benchmark's machinery, on a small model that stands where a real one would."""

import json
import sys
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from benchmarks.__main__ import main
from benchmarks.generation import mean_loss
from benchmarks.peak import model_multiply_adds
from omep.analysis.generation import LanguageModel
from tests import support
from tests.planning.doubles import use_double
from tests.session.genai_folder import write_folder


@pytest.fixture
def benchmark(tmp_path, monkeypatch):
    nodes = [support.node("Abs", "pixel_values", "y")]
    shape = [1, 3, 224, 224]
    onnx.save(
        support.model(nodes, {"pixel_values": shape}, {"y": shape}), tmp_path / "resnet50.onnx"
    )
    monkeypatch.chdir(tmp_path)

    def run(flags):
        words = "resnet50 --models . --engines omep --seconds 0.01 --threads 1 -o compiler=embedded"
        monkeypatch.setattr(sys, "argv", ["benchmarks", *words.split(), *flags.split()])
        main()

    return run


def test_a_row_is_measured_saved_and_drawn(benchmark, tmp_path, capsys):
    benchmark("-o placement=all --save results.json --chart chart.svg")
    result = json.loads((tmp_path / "results.json").read_text())["speed"]["1"]["resnet50"]["omep"]
    assert (result["error"], result["right"]) == (0, True)
    assert "1 of 1 node compiled in 1 region by the embedded compiler" in capsys.readouterr().out
    texts = list(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert f"{result['speedup']['ratio']:.2f}×" in texts


def test_a_wrong_answer_fails_the_benchmark(benchmark, monkeypatch):
    use_double(monkeypatch, mistakes={"Abs": "Neg"})
    with pytest.raises(SystemExit, match="answers are wrong"):
        benchmark("--quick")


def test_multiplications_are_counted():
    nodes = [support.node("Conv", "x k", "a", group=2), support.node("MatMul", "a w", "y")]
    constants = {"k": support.random(6, 2, 3, 3), "w": support.random(8, 5)}
    model = support.model(nodes, {"x": [1, 4, 10, 10]}, ["y"], constants).SerializeToString()
    feeds = {"x": np.zeros((1, 4, 10, 10), np.float32)}
    assert model_multiply_adds(model, feeds) == 6 * 8 * 8 * (2 * 3 * 3) + 6 * 8 * 5 * 8


def test_the_loss_is_that_of_each_next_token():
    chances = np.float32([[0.5, 0.25, 0.25], [0.125, 0.75, 0.125], [1 / 3] * 3])
    loss = mean_loss(np.log(chances) + 500, np.array([0, 1, 2]))
    assert loss == pytest.approx((np.log(4) + np.log(8)) / 2, abs=1e-4)


@pytest.fixture
def language_benchmark(tmp_path, monkeypatch):
    """A tiny decoder stands for SmolLM2, and a double for llama-bench: 32 tokens take it 0.32 s."""
    pytest.importorskip("onnxruntime_genai")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "smollm2-int4").mkdir()
    config = write_folder(tmp_path / "smollm2-int4") / "genai_config.json"
    config.write_text(config.read_text().replace('"context_length": 64', '"context_length": 256'))
    monkeypatch.setattr(
        LanguageModel, "encode", lambda _, text: np.int32(list(text[:20].encode())) % 49 + 1
    )
    answer = json.dumps([{"model_type": "llama 135M Q4_0", "samples_ns": [32e7] * 3}])
    (tmp_path / "llama-double").write_text(f"#!/bin/sh\necho \"$*\" >> calls\necho '{answer}'\n")
    (tmp_path / "llama-double").chmod(0o755)

    def run(flags):
        words = "--models . --quick --seconds 0.01 --threads 1 -o placement=all --save results.json"
        monkeypatch.setattr(sys, "argv", ["benchmarks", *words.split(), *flags.split()])
        main()
        return json.loads((tmp_path / "results.json").read_text())["speed"]["1"]

    return run


@pytest.mark.linux
def test_a_language_models_rows_have_a_loss_and_llama_cpp(language_benchmark, tmp_path, capsys):
    rows = language_benchmark(
        "smollm2-[tp]* --llama-bench llama-double --gguf m.gguf --chart c.svg"
    )
    token, prompt = rows["smollm2-token"], rows["smollm2-prompt"]
    assert [row["llama.cpp"]["seconds"] for row in (token, prompt)] == pytest.approx([0.01, 0.32])
    assert token["omep"]["loss"] == pytest.approx(prompt["ort"]["loss"], rel=1e-4)
    assert "by the embedded compiler" in token["omep"]["placement"]
    sizes = {line.partition("json ")[2] for line in (tmp_path / "calls").read_text().splitlines()}
    assert sizes == {"-p 0 -n 32 -d 128", "-p 128 -n 0"}
    assert "/ 400 |" in capsys.readouterr().out


@pytest.mark.linux
def test_a_worse_loss_fails_the_benchmark(language_benchmark, monkeypatch):
    use_double(monkeypatch, mistakes={"Add": "Sub"}, refuses=("GroupQueryAttention",))
    with pytest.raises(SystemExit, match="answers are wrong"):
        language_benchmark("smollm2-prompt")
