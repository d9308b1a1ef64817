"""Splits an AOT graph into segments for ONNX Runtime, and the torch calls between them.

Work runs in stages: even ones in torch, odd ones as one segment each. Views and size arithmetic
belong to no stage: each side repeats those that it needs. So only whole buffers cross a border,
none is copied, and a result that aliases another in eager mode aliases it here.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from omep.torch._export.support import is_size_arithmetic
from omep.torch._values import (
    AxisOrder,
    axis_order,
    expression,
    is_scalar,
    is_size,
    shape_of,
    value_of,
)

aten = torch.ops.aten


@dataclass(frozen=True)
class Port:
    """How one value enters a segment."""

    #: ``tensor``; ``number`` for a tensor of rank 0; or ``size`` for the first axis of an empty
    #: tensor, where shape inference can follow it.
    kind: str
    order: AxisOrder = None


@dataclass(frozen=True)
class Segment:
    #: Pure. Each node's ``meta["origin"]`` is the node of the whole graph that it copies.
    graph: fx.Graph
    inputs: tuple[fx.Node, ...]
    outputs: tuple[fx.Node, ...]

    def ports(self) -> list[Port]:
        return [_port(value_of(node)) for node in self.inputs]

    def output_orders(self) -> list[AxisOrder]:
        return [axis_order(value_of(node)) for node in self.outputs]


def _port(value: Any) -> Port:
    if isinstance(value, torch.Tensor):
        return Port("tensor", axis_order(value))
    return Port("size" if is_size(value) else "number")


class Segmentation:
    def __init__(self, graph: fx.Graph, refused: Collection[fx.Node]) -> None:
        self._graph = graph
        self._floating = {
            node for node in graph.nodes if node not in refused and _floats(node, refused)
        }
        #: The nodes that each node reads, looking through floating ones.
        self._sources: dict[fx.Node, set[fx.Node]] = {}
        for node in graph.nodes:
            self._sources[node] = self._anchors(node.all_input_nodes)
        self._stages = self._assign_stages(refused)
        self._members: dict[int, list[fx.Node]] = defaultdict(list)
        for node, stage in self._stages.items():
            self._members[stage].append(node)
        self._segments = self._cut_segments()

    @property
    def segments(self) -> list[Segment]:
        return list(self._segments.values())

    def driver(self, run_segment: Callable[..., Any]) -> fx.Graph:
        """The whole graph, with ``run_segment(index, *inputs)`` in place of each segment."""
        driver = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}

        def fetch(root: fx.Node) -> fx.Node:
            for node in _operands_first(root, copies, lambda node: node.all_input_nodes):
                copies[node] = driver.node_copy(node, copies.__getitem__)
                copies[node].meta, copies[node].type = {}, None
            return copies[root]

        indices = {stage: index for index, stage in enumerate(self._segments)}
        for stage in sorted(self._members):
            if stage % 2 == 0:
                for node in self._members[stage]:
                    fetch(node)
            elif segment := self._segments.get(stage):
                arguments = indices[stage], *map(fetch, segment.inputs)
                call = driver.call_function(run_segment, arguments)
                for index, node in enumerate(segment.outputs):
                    copies[node] = driver.call_function(operator.getitem, (call, index))
        fetch(self._graph.output_node())
        return driver

    def _anchors(self, nodes: Iterable[fx.Node]) -> set[fx.Node]:
        anchors: set[fx.Node] = set()
        for node in nodes:
            anchors |= self._sources[node] if node in self._floating else {node}
        return anchors

    def _assign_stages(self, refused: Collection[fx.Node]) -> dict[fx.Node, int]:
        """Each node as early as it can run, which gives the fewest segments."""
        stages = dict.fromkeys(self._graph.find_nodes(op="placeholder"), 0)
        last_effect = 0
        for node in self._graph.nodes:
            if node in self._floating or node.op in ("placeholder", "output"):
                continue
            stage = max((stages[source] for source in self._sources[node]), default=0)
            if node.op == "call_function" and node not in refused:
                stage |= 1
            else:
                stage += stage % 2
                if _has_effect(node):
                    stage = last_effect = max(stage, last_effect)
            stages[node] = stage
        self._delay(stages)
        return stages

    def _delay(self, stages: dict[fx.Node, int]) -> None:
        """Move what only a later segment reads into that segment, where it can fuse."""
        readers = defaultdict(list)
        for node in [*stages, self._graph.output_node()]:
            for source in self._sources[node]:
                readers[source].append(node)
        for node in reversed(stages):
            later = [stages.get(reader, 0) for reader in readers[node]]
            movable = stages[node] % 2 and node.target is not operator.getitem
            if movable and later and all(stage % 2 for stage in later):
                stages[node] = min(later)

    def _cut_segments(self) -> dict[int, Segment]:
        copiers = {
            stage: _Copier(members, self._floating, self._sources)
            for stage, members in sorted(self._members.items())
            if stage % 2
        }
        needed = set(self._sources[self._graph.output_node()])
        for stage, members in self._members.items():
            if stage % 2:
                needed |= self._anchors(copiers[stage].inputs)
            else:
                needed.update(*(self._sources[node] for node in members))
        return {
            stage: copier.finish(outputs)
            for stage, copier in copiers.items()
            if (outputs := [node for node in self._members[stage] if node in needed])
        }


def isolate(node: fx.Node) -> Segment:
    """A segment of one node, to try it alone."""
    items = [user for user in node.users if user.target is operator.getitem]
    return _Copier([node, *items], (), {}).finish(items or [node])


def _operands_first(
    root: fx.Node, done: Container[fx.Node], operands: Callable[[fx.Node], Sequence[fx.Node]]
) -> Iterator[fx.Node]:
    """The root and what it needs, with no recursion. The caller adds each node to ``done``."""
    pending = [root]
    while pending:
        if pending[-1] in done:
            pending.pop()
        elif missing := [node for node in operands(pending[-1]) if node not in done]:
            pending.extend(reversed(missing))
        else:
            yield pending.pop()


def _floats(node: fx.Node, refused: Collection[fx.Node]) -> bool:
    if node.op != "call_function":
        return False
    if node.target is operator.getitem:
        return node.args[0] not in refused and _floats(node.args[0], refused)
    return is_size_arithmetic(node) or node.target.is_view


def _has_effect(node: fx.Node) -> bool:
    """Random draws and assertions keep their order; so does whatever may hide one."""
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    return getattr(node.target, "namespace", None) != "aten" or bool(node.is_impure())


class _Copier:
    """Copies one stage's nodes, and the floating nodes that they read, to a graph of their own."""

    def __init__(
        self,
        members: Sequence[fx.Node],
        floating: Collection[fx.Node],
        sources: Mapping[fx.Node, set[fx.Node]],
    ) -> None:
        self._graph = fx.Graph()
        self._members = set(members)
        self._floating = floating
        self._sources = sources
        self._copies: dict[fx.Node, Any] = {}
        #: Where each symbolic size can be read: a tensor, and an axis of it.
        self._axes: dict[Any, tuple[fx.Node, int]] = {}
        self.inputs: list[fx.Node] = []
        seen: set[fx.Node] = set()
        for node in members:
            self._add_tensor_inputs(node, seen)
        for node in members:
            self._fetch(node)

    def finish(self, outputs: Sequence[fx.Node]) -> Segment:
        self._graph.output(tuple(self._copies[node] for node in outputs))
        return Segment(self._graph, tuple(self.inputs), tuple(outputs))

    def _add_tensor_inputs(self, node: fx.Node, seen: set[fx.Node]) -> None:
        pending = node.all_input_nodes[::-1]
        while pending:
            source = pending.pop()
            if source in seen or source in self._members or is_scalar(source):
                continue
            seen.add(source)
            if source in self._floating:
                pending.extend(reversed(source.all_input_nodes))
            else:
                self._copies[source] = self._add_input(source)
                for axis, size in enumerate(shape_of(source)):
                    self._axes.setdefault(size, (source, axis))

    def _add_input(self, node: fx.Node) -> fx.Node:
        last = self._copies[self.inputs[-1]] if self.inputs else None
        with self._graph.inserting_after(last) if last else self._graph.inserting_before():
            placeholder = self._graph.placeholder(node.name)
        placeholder.meta["val"] = value_of(node)
        self.inputs.append(node)
        return placeholder

    def _fetch(self, root: fx.Node) -> None:
        for node in _operands_first(root, self._copies, self._operands):
            self._copies[node] = self._copy(node) if self._is_copied(node) else self._scalar(node)

    def _operands(self, node: fx.Node) -> Sequence[fx.Node]:
        return node.all_input_nodes if self._is_copied(node) else ()

    def _is_copied(self, node: fx.Node) -> bool:
        """Whether the segment computes a node. It may instead be told a scalar, or look it up."""
        if not is_scalar(node):
            return True
        formula = expression(value_of(node))
        if isinstance(formula, int | float) or formula in self._axes or node not in self._floating:
            return False
        return _is_exact_in_onnx(node) or not self._members.isdisjoint(self._sources[node])

    def _copy(self, node: fx.Node) -> fx.Node:
        copy = self._graph.node_copy(node, self._copies.__getitem__)
        copy.meta = {"val": value_of(node), "origin": node}
        return copy

    def _scalar(self, node: fx.Node) -> Any:
        formula = expression(value_of(node))
        if isinstance(formula, int | float):
            return formula
        if formula not in self._axes:
            return self._add_input(node)
        tensor, axis = self._axes[formula]
        size = self._graph.call_function(aten.sym_size.int, (self._copies[tensor], axis))
        size.meta["val"] = value_of(node)
        return size


def _is_exact_in_onnx(node: fx.Node) -> bool:
    """ONNX has Python's integer arithmetic, but for the division of negative numbers."""
    values = fx.node.map_arg(node.args, value_of)
    if node.target is operator.floordiv:
        return all(map(is_size, values))
    return node.target in (operator.add, operator.sub, operator.mul) and all(
        isinstance(value, int | torch.SymInt) for value in values
    )
