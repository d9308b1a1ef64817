"""Rewrites float16 and bfloat16 arithmetic as float32 between Casts.

Inputs, weights and results stay narrow in memory. What lies between them is not rounded, unless
the program casts it, or an operator's result would jump with the rounding.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from omep.torch._aten.names import ATTENTION
from omep.torch._export.editing import cast, scalar_like, traced_value
from omep.torch._export.support import CASTS
from omep.torch._values import HALF_DTYPES, is_scalar, tensors_in, value_of

aten = torch.ops.aten

#: These only move elements, so they do not need them wide.
_MOVES = (
    *(aten.view, aten.permute, aten.slice, aten.select, aten.unsqueeze, aten.cat),
    *(aten.embedding, aten.index_select, aten.gather, aten.clone, aten.alias),
)
_COMPARISONS = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)
_STEP_FUNCTIONS = (aten.floor, aten.ceil, aten.round, aten.trunc)
_MATMULS = (
    *(aten.mm, aten.addmm, aten.bmm, aten.matmul, aten.convolution),
    ATTENTION.overloadpacket,
)


def widen_half_floats(graph: fx.Graph) -> None:
    widener = _Widener(graph)
    if widener.declared:
        for node in list(graph.nodes):
            with graph.inserting_before(node):
                widener.visit(node)


class _Widener:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        #: The type that torch traced, for each value of a half type.
        self.declared = {
            node: value.dtype
            for node in graph.nodes
            if isinstance(value := value_of(node), torch.Tensor) and value.dtype in HALF_DTYPES
        }
        self._casts: dict[tuple[fx.Node, torch.dtype], fx.Node] = {}

    def visit(self, node: fx.Node) -> None:
        packet = _packet(node)
        if node.op == "output" or (packet in _MOVES and self._moves_narrow_values(node)):
            _map_operands(node, self._narrow)
        elif node.op != "call_function" or is_scalar(node):
            return
        elif node.target in CASTS:
            self._visit_cast(node)
        else:
            if packet in _COMPARISONS:
                self._round_comparands(node)
            jumps = packet in _STEP_FUNCTIONS or not _gives_floats(node)
            _map_operands(node, self._rounded if jumps else self._wide)
            self._widen_result(node)

    def _visit_cast(self, node: fx.Node) -> None:
        source = node.args[0]
        if not _gives_floats(node):
            _map_operands(node, self._rounded)
        elif node in self.declared and (
            self.declared.get(source) == self.declared[node] or _feeds_only_matmuls(node)
        ):
            # Autocast narrows a matmul's operands for speed, and here that would only cost.
            self._widen_result(node)

    def _moves_narrow_values(self, node: fx.Node) -> bool:
        sources = [source for source in node.all_input_nodes if not is_scalar(source)]
        floats = [source for source in sources if value_of(source).is_floating_point()]
        alike = all(self.declared.get(source) == self.declared.get(node) for source in floats)
        return alike and any(value_of(source).dtype in HALF_DTYPES for source in floats)

    def _round_comparands(self, node: fx.Node) -> None:
        """torch compares in the common type, so ``x == 0.1`` holds for a half ``x`` of 0.1."""
        halves = [operand for operand in node.args if operand in self.declared]
        if len(halves) != 1:
            return
        half, dtype = halves[0], self.declared[halves[0]]
        position = 1 - node.args.index(half)
        other = node.args[position]
        if not isinstance(other, fx.Node) or is_scalar(other):
            other = scalar_like(other, self._wide(half))
        elif value_of(other).is_floating_point() and (
            value_of(other).dim() or not value_of(half).dim()
        ):
            return
        node.target = node.target.overloadpacket.Tensor
        node.update_arg(position, cast(cast(other, dtype), torch.float32))

    def _widen_result(self, node: fx.Node) -> None:
        def widen(value: Any) -> Any:
            if isinstance(value, torch.Tensor) and value.dtype in HALF_DTYPES:
                return traced_value(self._graph, aten._to_copy.default, value, dtype=torch.float32)
            return (
                torch.float32 if isinstance(value, torch.dtype) and value in HALF_DTYPES else value
            )

        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), widen)
        node.meta["val"] = fx.node.map_aggregate(value_of(node), widen)

    def _narrow(self, node: fx.Node) -> fx.Node:
        return self._cast(node, self.declared[node]) if node in self.declared else node

    def _wide(self, node: fx.Node) -> fx.Node:
        return self._cast(node, torch.float32) if node in self.declared else node

    def _rounded(self, node: fx.Node) -> fx.Node:
        return self._cast(self._narrow(node), torch.float32) if node in self.declared else node

    def _cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        if (node, dtype) not in self._casts:
            self._casts[node, dtype] = cast(node, dtype)
        return self._casts[node, dtype]


def _packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _gives_floats(node: fx.Node) -> bool:
    """Whether the results that are read are all floats."""
    results = node.users if isinstance(value_of(node), list | tuple) else [node]
    return all(t.is_floating_point() for t in tensors_in([value_of(each) for each in results]))


def _map_operands(node: fx.Node, convert: Any) -> None:
    if node.target is not operator.getitem:
        node.args, node.kwargs = fx.node.map_arg((node.args, node.kwargs), convert)


def _feeds_only_matmuls(node: fx.Node) -> bool:
    readers = list(node.users)
    while readers:
        reader = readers.pop()
        if getattr(reader.target, "is_view", False):
            readers.extend(reader.users)
        elif _packet(reader) not in _MATMULS and not is_scalar(reader):
            return False
    return True
