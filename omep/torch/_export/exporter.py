"""Turns a graph's segments into ONNX models. A warm start never imports this."""

from __future__ import annotations

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import fx

from omep.torch._export.assembly import assemble
from omep.torch._export.partition import Segment, Segmentation, isolate
from omep.torch._export.patterns import apply_patterns
from omep.torch._export.prepare import REWRITTEN, prepare_segment, tracing_like
from omep.torch._export.store import ExportedGraph, ExportedModel, describe
from omep.torch._export.support import find_refusals, is_size_arithmetic
from omep.torch._export.templates import has_onnx_form
from omep.torch._settings import ExportSettings


def export_graph(graph: fx.Graph, settings: ExportSettings) -> ExportedGraph:
    """Export all that can be. A node that spoils its segment moves to torch, and the rest stay."""
    refusals = find_refusals(graph, settings.fused_attention)
    for node in graph.nodes:
        if node.op != "call_function" or node in refusals or is_size_arithmetic(node):
            continue
        if node.target not in REWRITTEN and not has_onnx_form(node, settings):
            _refuse(node, "it has no ONNX form", refusals)
    trials: dict[str, str | None] = {}
    while True:
        refused_before = len(refusals)
        models = []
        for segment in Segmentation(graph, refusals).segments:
            try:
                models.append(_export(segment, settings))
            except Exception as error:
                for node, reason in _blame(segment, error, settings, trials).items():
                    _refuse(node, reason, refusals)
        if len(refusals) == refused_before:
            positions = {node: position for position, node in enumerate(graph.nodes)}
            return ExportedGraph({positions[n]: why for n, why in refusals.items()}, models)


def _refuse(node: fx.Node, reason: str, refusals: dict[fx.Node, str]) -> None:
    refusals[node] = reason
    if isinstance(node.meta.get("val"), list | tuple):
        refusals.update(dict.fromkeys(node.users, reason))


def _blame(
    segment: Segment, error: Exception, settings: ExportSettings, trials: dict[str, str | None]
) -> dict[fx.Node, str]:
    """The nodes that fail alone too, or else all of them. ``trials`` remembers each kind."""
    nodes = [node.meta["origin"] for node in segment.graph.nodes if "origin" in node.meta]
    blamed = {}
    for node in nodes:
        if not isinstance(node.target, torch._ops.OpOverload) or is_size_arithmetic(node):
            continue
        alone = isolate(node)
        kind = describe(alone.graph)
        if kind not in trials:
            try:
                _export(alone, settings)
                trials[kind] = None
            except Exception as failure:
                trials[kind] = _reason(failure)
        if reason := trials[kind]:
            blamed[node] = reason
    if blamed:
        return blamed
    arithmetic = [node for node in nodes if is_size_arithmetic(node)]
    whole = [node for node in nodes if not isinstance(node.meta["val"], list | tuple)]
    return dict.fromkeys(arithmetic or [*whole, *nodes], _reason(error))


def _reason(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return f"its export failed: {type(error).__name__}: {first_line[:200]}"


def _export(segment: Segment, settings: ExportSettings) -> ExportedModel:
    with tracing_like(segment):
        model = assemble(prepare_segment(segment), settings)
    applied = {}
    if settings.rewrites:
        editable = ir.from_proto(model)
        applied = apply_patterns(editable, settings.rewrites)
        passes.RemoveUnusedNodesPass()(editable)
        model = ir.to_proto(editable)
    return ExportedModel(
        model.SerializeToString(),
        [value.name for value in model.graph.input],
        [value.name for value in model.graph.output],
        applied,
    )
