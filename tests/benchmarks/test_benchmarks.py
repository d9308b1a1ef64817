"""The benchmark's machinery, on a small model that stands where a real one would."""

import json
import sys
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from benchmarks.__main__ import main
from benchmarks.peak import model_multiply_adds
from tests import support
from tests.planning.doubles import use_double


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
