"""Exported graphs, kept in memory and on disk under a key that describes the graph."""

from __future__ import annotations

import functools
import importlib.metadata
import json
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import fx

from omep.hashing import digest, source_digest
from omep.native.cache import open_cache
from omep.torch._settings import ExportSettings
from omep.torch._values import (
    SCALAR_TYPES,
    axis_order,
    expression,
    fills_its_storage,
    formula_text,
    is_size,
    shape_of,
    unsupported_tensor,
)

_INDEX = "graph.json"
_GRAPHS_IN_MEMORY = 512


@dataclass(frozen=True)
class ExportedModel:
    content: bytes
    inputs: list[str]
    outputs: list[str]
    #: How often each of onnxscript's rules matched.
    rewrites: dict[str, int]


@dataclass(frozen=True)
class ExportedGraph:
    #: Why a node runs in torch, by its position. The segments follow from these alone.
    refusals: dict[int, str]
    #: One for each segment. They hold no weights and none of the graph's constant tensors.
    models: list[ExportedModel]


_memory: OrderedDict[tuple[str, Path | None], ExportedGraph] = OrderedDict()


def graph_key(graph: fx.Graph, settings: ExportSettings) -> str:
    names = [] if settings.rename_inputs else [node.name for node in graph.nodes]
    return digest(exporter_identity(), repr(settings), describe(graph), repr(names))


def load_or_export(
    key: str, folder: Path | None, export: Callable[[], ExportedGraph]
) -> tuple[ExportedGraph, str]:
    """The exported graph, and where it came from: ``memory``, ``disk`` or ``export``."""
    found = _memory.pop((key, folder), None)
    source = "memory"
    if found is None:
        with open_cache(folder).entry("torch", key, lambda new: _write(export(), new)) as entry:
            found, source = _read(entry.folder), "disk" if entry.hit else "export"
    _memory[key, folder] = found
    if len(_memory) > _GRAPHS_IN_MEMORY:
        _memory.popitem(last=False)
    return found, source


def describe(graph: fx.Graph) -> str:
    """All of a graph that shapes its export: operators, arguments, types and layouts."""
    positions = {node: f"%{position}" for position, node in enumerate(graph.nodes)}
    lines = []
    for node in graph.nodes:
        target = operator_name(node) if node.op == "call_function" else node.op
        arguments = fx.node.map_arg((node.args, node.kwargs), lambda n: [positions[n]])
        lines.append(f"{target} {arguments!r} {_describe_value(node.meta.get('val'))}")
    return "\n".join(lines)


def operator_name(node: fx.Node) -> str:
    if isinstance(node.target, torch._ops.OperatorBase):
        return str(node.target)
    return str(getattr(node.target, "__qualname__", node.target))


def _describe_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return str([_describe_value(item) for item in value])
    if isinstance(value, torch.Tensor):
        return unsupported_tensor(value) or (
            f"{value.dtype}{list(map(formula_text, shape_of(value)))}"
            f"{axis_order(value)}{fills_its_storage(value)}"
        )
    if isinstance(value, SCALAR_TYPES):
        return f"{type(value).__name__} {expression(value)} {is_size(value)}"
    return type(value).__name__


@functools.cache
def exporter_identity() -> str:
    """Another version of any part may export otherwise, or write another format."""
    versions = [importlib.metadata.version(name) for name in ("onnxscript", "onnx_ir")]
    return digest(
        source_digest("torch"), *versions, str(torch.__version__), onnxruntime.__version__
    )


def _write(graph: ExportedGraph, folder: Path) -> None:
    for index, model in enumerate(graph.models):
        (folder / f"{index}.onnx").write_bytes(model.content)
    models = [[model.inputs, model.outputs, model.rewrites] for model in graph.models]
    (folder / _INDEX).write_text(
        json.dumps({"refusals": graph.refusals, "models": models}), "utf-8"
    )


def _read(folder: Path) -> ExportedGraph:
    index = json.loads((folder / _INDEX).read_bytes())
    return ExportedGraph(
        {int(position): reason for position, reason in index["refusals"].items()},
        [
            ExportedModel((folder / f"{position}.onnx").read_bytes(), *facts)
            for position, facts in enumerate(index["models"])
        ],
    )
