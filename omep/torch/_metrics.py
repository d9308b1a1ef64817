"""Counts and times the calls of each graph, while somebody is watching."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omep.errors import OptionError
from omep.native.cache import open_cache
from omep.report import Report, merge_reports
from omep.torch import config
from omep.torch._settings import chosen_cache_dir
from omep.torch._tables import render

_FORMATS = ("table", "dict", "json")
_SORT_KEYS = {
    "time": "total_seconds",
    "calls": "calls",
    "hits": "cache_hits",
    "mean": "mean_ms",
    "compile": "compile_seconds",
    "order": None,
}


@dataclass(eq=False)
class GraphFacts:
    """What is known of a graph whether or not anybody watches."""

    key: str
    #: ``inference``, ``forward``, ``backward``, or ``eager`` for a call that could not be traced.
    kind: str
    #: Where its ONNX models came from: ``export``, ``disk`` or ``memory``.
    source: str
    cache_dir: Path | None
    segments: int = 0
    #: The operators that each call runs in torch, by name and reason.
    fallbacks: Counter[tuple[str, str]] = field(default_factory=Counter)
    compile_seconds: float = 0.0
    #: By the hash of a segment's model: what runs it, and the provider's report if it has one.
    sessions: dict[int, tuple[str, Report | None]] = field(default_factory=dict)

    def add_session(self, model: bytes, runner: str, report: Report | None) -> None:
        self.sessions[hash(model)] = runner, report


@dataclass
class _Tally:
    calls: int = 0
    hits: int = 0
    seconds: float = 0.0
    fallbacks: Counter[tuple[str, str]] = field(default_factory=Counter)


class Metrics:
    """The calls of one ``explain_context`` block. ``str()`` gives the table."""

    def __init__(
        self, format: str = "table", sort_by: str = "time", detailed: bool = False
    ) -> None:
        _check_choices(format, sort_by)
        self._format = format
        self._sort_by = sort_by
        self._detailed = detailed
        self._tallies: dict[GraphFacts, _Tally] = {}

    @property
    def data(self) -> dict[str, Any]:
        """The figures so far."""
        return self._data(self._sort_by)

    @property
    def result(self) -> Any:
        """The figures so far, in the format that was asked for."""
        return render(self.data, self._format, self._detailed)

    def __str__(self) -> str:
        return str(render(self.data, "table", self._detailed))

    def _data(self, sort_by: str) -> dict[str, Any]:
        same_graph: dict[tuple[str, str], list[tuple[GraphFacts, _Tally]]] = {}
        with _lock:
            for facts, tally in self._tallies.items():
                same_graph.setdefault((facts.key, facts.kind), []).append((facts, tally))
            graphs = [_graph_data(copies) for copies in same_graph.values()]
            folder = next((f.cache_dir for f in reversed(self._tallies)), chosen_cache_dir())
        seconds = sum(graph["total_seconds"] for graph in graphs)
        for graph in graphs:
            graph["share"] = graph["total_seconds"] / seconds if seconds else 0.0
        if column := _SORT_KEYS[sort_by]:
            graphs.sort(key=lambda graph: graph[column], reverse=True)
        calls = sum(graph["calls"] for graph in graphs)
        hits = sum(graph["cache_hits"] for graph in graphs)
        fallbacks = sum(entry["count"] for graph in graphs for entry in graph["fallbacks"])
        summary = {
            "total_inference_calls": calls,
            "total_cache_hits": hits,
            "unique_graphs": len(graphs),
            "cache_hit_rate": hits / calls if calls else 0.0,
            "eager_fallbacks": fallbacks,
            "total_eager_fallbacks": fallbacks,
            "cache_dir": str(folder or open_cache(None).root.parent),
        }
        return {"summary": summary, "graphs": graphs}


_lock = threading.Lock()
#: The blocks that are open. Hot paths read it, and do nothing more if it is empty.
watchers: list[Metrics] = []


def count_call(facts: GraphFacts, seconds: float, hit: bool) -> None:
    with _lock:
        for tally in _tallies(facts):
            tally.calls += 1
            tally.hits += hit
            tally.seconds += seconds
            tally.fallbacks.update(facts.fallbacks)


def count_fallback(facts: GraphFacts, what: str, reason: str) -> None:
    with _lock:
        for tally in _tallies(facts):
            tally.fallbacks[what, reason] += 1


def explain(format: str = "table", sort_by: str = "time", detailed: bool = False) -> Any:
    """The calls made while ``config.enable_explain`` was on, as a table, a dict or JSON.

    ``detailed`` adds what each graph compiled to the table. The other formats always have that.
    """
    # onnx-mlir's package takes the last two in the other order.
    if isinstance(sort_by, bool):
        sort_by, detailed = detailed or "time", sort_by
    _check_choices(format, sort_by)
    data = _process_wide._data(sort_by)
    if format != "table" or data["graphs"]:
        return render(data, format, detailed)
    if config.enable_explain:
        return f"No metrics have been collected yet.\n{render(data, format, detailed)}"
    return "explain() is not enabled. Set omep.torch.config.enable_explain = True first."


def clear_metrics() -> None:
    """Forget the calls that ``explain()`` would report, and those of the blocks that are open."""
    with _lock:
        for metrics in (_process_wide, *watchers):
            metrics._tallies.clear()


@contextlib.contextmanager
def explain_context(
    format: str = "table",
    sort_by: str = "time",
    export_to: str | os.PathLike[str] | None = None,
    detailed: bool = False,
) -> Iterator[Metrics]:
    """Record the calls in a block, on all threads.

    At its end the figures go to ``export_to``: as JSON, or as the table if that is the format
    and the name does not end in ``.json``.
    """
    metrics = Metrics(format, sort_by, detailed)
    path = Path(export_to).absolute() if export_to is not None else None
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            raise IsADirectoryError(f"export_to must name a file, but {path} is a folder.")
    with _lock:
        watchers.append(metrics)
    try:
        yield metrics
    finally:
        with _lock:
            watchers.remove(metrics)
        if path:
            as_table = format == "table" and path.suffix.lower() != ".json"
            text = render(metrics.data, "table" if as_table else "json", detailed)
            path.write_text(text + "\n", "utf-8")


def _tallies(facts: GraphFacts) -> list[_Tally]:
    everyone = [*watchers, _process_wide] if config.enable_explain else watchers
    return [metrics._tallies.setdefault(facts, _Tally()) for metrics in everyone]


def _check_choices(format: str, sort_by: str) -> None:
    for name, value, choices in (("format", format, _FORMATS), ("sort_by", sort_by, _SORT_KEYS)):
        if value not in choices:
            raise OptionError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def _graph_data(copies: list[tuple[GraphFacts, _Tally]]) -> dict[str, Any]:
    """One row for a graph, however many times torch handed it over."""
    first = copies[0][0]
    calls = sum(tally.calls for _, tally in copies)
    seconds = sum(tally.seconds for _, tally in copies)
    fallbacks = sum((tally.fallbacks for _, tally in copies), Counter[tuple[str, str]]())
    sessions = {key: found for facts, _ in copies for key, found in facts.sessions.items()}
    report = merge_reports(report for _, report in sessions.values() if report)
    runners = {region.compiler for region in report.regions} | {
        runner for runner, part in sessions.values() if part is None or part.left_on_ort
    }
    return {
        "graph": first.key[:12],
        "kind": first.kind,
        "calls": calls,
        "cache_hits": sum(tally.hits for _, tally in copies),
        "compile_seconds": sum(facts.compile_seconds for facts, _ in copies),
        "mean_ms": 1000 * seconds / calls if calls else 0.0,
        "total_seconds": seconds,
        "source": first.source,
        "segments": first.segments,
        "run_by": sorted(runners) + (["torch"] if fallbacks else []),
        "compiled_nodes": report.compiled_nodes,
        "regions": len(report.regions),
        "regions_from_cache": sum(region.cache_hit for region in report.regions),
        "left_on_ort": _reasons(Counter((n.op_type, n.reason) for n in report.left_on_ort)),
        "fallbacks": _reasons(fallbacks),
    }


def _reasons(counts: Counter[tuple[str, str]]) -> list[dict[str, Any]]:
    return [
        {"operator": operator, "reason": reason, "count": count}
        for (operator, reason), count in counts.most_common()
    ]


_process_wide = Metrics()
