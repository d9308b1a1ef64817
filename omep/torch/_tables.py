"""Prints the figures of ``explain`` as tables or JSON."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from omep.report import counted, format_table, printable


def render(data: dict[str, Any], format: str, detailed: bool) -> Any:
    if format == "dict":
        return data
    return json.dumps(data, indent=2) if format == "json" else _table(data, detailed)


def _table(data: dict[str, Any], detailed: bool) -> str:
    summary, graphs = data["summary"], data["graphs"]
    heading = (
        f"{counted(summary['total_inference_calls'], 'call')} "
        f"of {counted(summary['unique_graphs'], 'graph')}, "
        f"{counted(summary['total_cache_hits'], 'cache hit')} ({summary['cache_hit_rate']:.0%}), "
        f"{counted(summary['eager_fallbacks'], 'eager fallback')}\n"
        f"Cache Directory: {printable(summary['cache_dir'])}"
    )
    header = (
        "graph",
        "kind",
        "calls",
        "hits",
        "compile s",
        "mean ms",
        "total s",
        "share",
        "run by",
    )
    rows = [
        (
            graph["graph"],
            graph["kind"],
            str(graph["calls"]),
            str(graph["cache_hits"]),
            f"{graph['compile_seconds']:.2f}",
            f"{graph['mean_ms']:.3f}",
            f"{graph['total_seconds']:.3f}",
            f"{graph['share']:.0%}",
            ", ".join(graph["run_by"]),
        )
        for graph in graphs
    ]
    blocks = [
        heading,
        format_table(header, rows),
        _detail_table(graphs) if detailed else "",
        _reason_table(graphs, "fallbacks", "ran in torch"),
        _reason_table(graphs, "left_on_ort", "left on ONNX Runtime"),
    ]
    return "\n\n".join(block for block in blocks if block)


def _detail_table(graphs: Iterable[dict[str, Any]]) -> str:
    columns = ("graph", "source", "segments", "regions", "regions_from_cache", "compiled_nodes")
    rows = [tuple(str(graph[column]) for column in columns) for graph in graphs]
    return format_table(tuple(column.replace("_", " ") for column in columns), rows)


def _reason_table(graphs: Iterable[dict[str, Any]], column: str, title: str) -> str:
    rows = [
        (graph["graph"], entry["operator"], str(entry["count"]), entry["reason"])
        for graph in graphs
        for entry in graph[column]
    ]
    return format_table(("graph", title, "count", "reason"), rows)
