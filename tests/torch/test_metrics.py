import json
import time

import pytest
import torch

import omep.torch
from omep.errors import OptionError
from omep.torch import _metrics, explain, explain_context
from omep.torch._runtime import graph
from tests.torch.support import STOCK_ORT

X = torch.ones(3)


@pytest.fixture
def functions(tmp_path, monkeypatch):
    monkeypatch.setattr(omep.torch.config, "cache_dir", tmp_path / "cache")
    monkeypatch.setattr(_metrics, "_process_wide", _metrics.Metrics())
    return [
        torch.compile(function, backend="omep", options=STOCK_ORT)
        for function in (lambda x: x + 1, lambda x: (x * 2).lgamma())
    ]


def test_figures_are_live_sorted_and_exported(functions, tmp_path):
    rare, common = functions
    path = tmp_path / "logs" / "a" / "metrics.json"
    with explain_context(sort_by="calls", export_to=path) as metrics:
        rare(X)
        assert metrics.data["summary"]["total_inference_calls"] == 1
        for _ in range(3):
            common(X)
    common(X)
    assert metrics.data["summary"] == {
        "total_inference_calls": 4,
        "total_cache_hits": 2,
        "unique_graphs": 2,
        "cache_hit_rate": 0.5,
        "eager_fallbacks": 3,
        "total_eager_fallbacks": 3,
        "cache_dir": str(tmp_path / "cache"),
    }
    graphs = metrics.data["graphs"]
    assert [(graph["calls"], graph["cache_hits"]) for graph in graphs] == [(3, 2), (1, 0)]
    assert sum(graph["share"] for graph in graphs) == pytest.approx(1)
    assert graphs[0]["mean_ms"] == pytest.approx(1000 * graphs[0]["total_seconds"] / 3)
    assert graphs[0]["compile_seconds"] > 0
    assert json.loads(path.read_text()) == metrics.data


def test_formats_and_nested_blocks(functions, tmp_path):
    with explain_context(export_to=tmp_path / "table.txt") as outer:
        functions[1](X)
        with explain_context("json") as inner:
            functions[1](X)
    assert json.loads(inner.result)["summary"]["total_inference_calls"] == 1
    assert "2 calls of 1 graph" in outer.result
    assert "it has no ONNX form" in (tmp_path / "table.txt").read_text()


def test_explain_reports_what_ran_while_it_was_enabled(functions, monkeypatch):
    functions[0](X)
    assert "enable_explain" in explain()
    monkeypatch.setattr(omep.torch.config, "enable_explain", True)
    functions[0](X)
    assert explain("dict")["summary"]["total_inference_calls"] == 1
    assert json.loads(explain("json")) == explain("dict")
    assert "onnxruntime" in explain()
    assert "\nCache Directory: " in explain()
    assert "compiled nodes" not in explain()
    assert "compiled nodes" in explain(detailed=True) == explain("table", True, "calls")
    omep.torch.clear_metrics()
    assert explain("dict")["summary"]["total_inference_calls"] == 0


def test_compile_seconds_count_dynamos_tracing(functions):
    @torch.compiler.assume_constant_result
    def slow_to_trace():
        time.sleep(0.5)
        return 2

    compiled = torch.compile(lambda x: x * slow_to_trace(), backend="omep", options=STOCK_ORT)
    start = time.perf_counter()
    with explain_context() as metrics:
        compiled(X)
    assert 0.5 < metrics.data["graphs"][0]["compile_seconds"] < time.perf_counter() - start


def test_nothing_is_timed_or_counted_when_off(functions, monkeypatch):
    functions[0](X)
    monkeypatch.setattr(graph, "time", None)
    monkeypatch.setattr(graph, "count_call", None)
    assert functions[0](X).tolist() == [2, 2, 2]


def test_figures_are_exported_when_the_block_raises(functions, tmp_path):
    with pytest.raises(ZeroDivisionError), explain_context("dict", export_to=tmp_path / "m"):
        functions[0](X)
        raise ZeroDivisionError
    assert json.loads((tmp_path / "m").read_text())["summary"]["total_inference_calls"] == 1


@pytest.mark.parametrize("bad", [{"format": "xml"}, {"sort_by": "name"}])
def test_a_bad_choice_fails_before_the_block(bad):
    with pytest.raises(OptionError, match="must be one of"), explain_context(**bad):
        pytest.fail("the block ran")
