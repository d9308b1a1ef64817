"""An exported graph as plain data: all that a run needs, and none of torch's traced values."""

from __future__ import annotations

import operator
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import fx

from omep.torch._export.partition import Port, Segmentation
from omep.torch._export.store import (
    ExportedGraph,
    ExportedModel,
    graph_key,
    load_or_export,
    operator_name,
)
from omep.torch._export.support import is_computation
from omep.torch._settings import Settings
from omep.torch._values import AxisOrder


@dataclass(frozen=True)
class _Result:
    """The result of the node at this position."""

    position: int


class Listing:
    """An FX graph that can be pickled."""

    def __init__(self, graph: fx.Graph) -> None:
        results = {node: _Result(position) for position, node in enumerate(graph.nodes)}
        self._nodes = [
            (node.op, node.target, fx.node.map_arg((node.args, node.kwargs), results.__getitem__))
            for node in graph.nodes
        ]

    def to_graph(self) -> fx.Graph:
        graph = fx.Graph()
        nodes: list[fx.Node] = []

        def resolve(value: Any) -> Any:
            return nodes[value.position] if isinstance(value, _Result) else value

        for op, target, arguments in self._nodes:
            nodes.append(graph.create_node(op, target, *fx.node.map_aggregate(arguments, resolve)))
        return graph


@dataclass(frozen=True)
class ProgramSegment:
    model: ExportedModel
    ports: list[Port]
    output_orders: list[AxisOrder]
    #: For each input, its position among the whole graph's, if it is one of those.
    graph_inputs: list[int | None]
    #: The same work in torch's operators, for a run that fails.
    operators: Listing


@dataclass(frozen=True)
class GraphProgram:
    key: str
    #: The graph, with a call of ``run_segment`` in place of each segment.
    driver: Listing
    #: What the driver's ``get_attr`` nodes name.
    attributes: dict[str, Any]
    segments: list[ProgramSegment]
    #: The operators that each call runs in torch, by name and reason.
    fallbacks: Counter[tuple[str, str]]
    #: How many operators the graph has in all.
    operators: int


def run_segment(index: int, *inputs: Any) -> Any:
    """Marks a segment's place in a driver. The runtime puts a session there."""
    raise NotImplementedError


def make_program(module: fx.GraphModule, settings: Settings) -> tuple[GraphProgram, str]:
    """The program of an AOT graph, and where its models came from."""
    graph = module.graph
    key = graph_key(graph, settings.export)
    folder = settings.options.cache_dir
    exported, source = load_or_export(key, folder, lambda: _export(graph, settings))
    nodes = list(graph.nodes)
    refusals = {nodes[position]: reason for position, reason in exported.refusals.items()}
    partition = Segmentation(graph, refusals)
    inputs = {node: place for place, node in enumerate(graph.find_nodes(op="placeholder"))}
    segments = [
        ProgramSegment(
            model,
            segment.ports(),
            segment.output_orders(),
            [inputs.get(node) for node in segment.inputs],
            Listing(segment.graph),
        )
        for segment, model in zip(partition.segments, exported.models, strict=True)
    ]
    names = [node.target for node in graph.find_nodes(op="get_attr")]
    fallbacks = Counter(
        (operator_name(node), reason) for node, reason in refusals.items() if is_computation(node)
    )
    program = GraphProgram(
        key,
        Listing(partition.driver(run_segment)),
        {name: operator.attrgetter(name)(module) for name in names},
        segments,
        fallbacks,
        sum(map(is_computation, nodes)),
    )
    return program, source


def _export(graph: fx.Graph, settings: Settings) -> ExportedGraph:
    # Seconds of imports, which a cache hit saves.
    from omep.torch._export.exporter import export_graph

    return export_graph(graph, settings.export)
