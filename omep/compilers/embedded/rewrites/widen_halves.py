"""Computes a float16 or bfloat16 graph in float32.

Inputs, weights and outputs stay narrow. A value is widened where an operator computes with it, and
is not rounded again until it leaves, which is also how ORT's CPU provider runs such a model.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np

from omep.compilers.embedded.ops.registry import MICROSOFT, OPERATORS, Reads
from omep.compilers.embedded.target import Target
from omep.graph.draft import Draft
from omep.graph.model import HALVES, DType, Graph, Node

#: Where attention takes its past keys and values. They stay narrow, and so do the present ones.
_PASTS = {
    ("", "Attention"): (4, 5),
    (MICROSOFT, "Attention"): (4,),
    (MICROSOFT, "GroupQueryAttention"): (3, 4),
    (MICROSOFT, "MultiHeadAttention"): (6, 7),
}
#: ORT drops a model's own Cast to float16 before an operator that it runs in float32. These it
#: runs in float16, so they see the rounding.
_RUN_NARROW_BY_ORT = re.compile(
    r"Celu|Clip|Dropout|IsNaN|Max|Min|Mod|Round|Shrink|Sign|MatMulNBits|RotaryEmbedding"
    r"|(De)?[Qq]uantizeLinear|.*(Layer|RMS)Normalization|(GroupQuery)?Attention|.*Scatter.*"
)
#: Attributes that name the type of a result.
_RESULT_TYPES = ("dtype", "output_dtype", "output_datatype")


def widen_halves(graph: Graph, target: Target) -> Graph:
    """A widened value keeps its name, and changes its type to float32."""
    if not any(known.dtype in HALVES for known in graph.types.values()):
        return graph
    widening = _Widening(graph)
    for node in graph.nodes:
        widening.visit(node)
    return widening.finish()


class _Widening:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._draft = graph, Draft(graph)
        self._halves = {n: known.dtype for n, known in graph.types.items() if known.dtype in HALVES}
        self._outputs = frozenset(graph.outputs)
        self._read = {name for node in graph.nodes for name in node.inputs}
        #: The halves that are held as float32, each with the node that makes it.
        self._wide: dict[str, Node] = {}
        #: Those of them that the model itself casts to a half type.
        self._cast: set[str] = set()
        self._converted: dict[tuple[str, DType], str] = {}

    def visit(self, node: Node) -> None:
        key = node.domain, node.op_type
        entry = OPERATORS.get(key)
        read = [name for name in node.inputs if name in self._halves]
        is_typed = all(name in self._graph.types for name in node.outputs if name)
        if entry is None or not is_typed or node.op_type == "BitCast":
            self._keep_narrow(node)
        elif entry.reads == Reads.SHAPE or not (read or self._halves.keys() & node.outputs):
            self._draft.nodes.append(node)
        elif key in (("", "Cast"), ("", "CastLike")):
            self._visit_cast(node)
        elif not entry.types >= HALVES:
            self._widen(node)
        elif key in _PASTS:
            self._widen(node, _PASTS[key])
        elif all(map(self._is_rounded, read)) or self._may_leave_narrow(node, read):
            # It only moves elements, which is half the work on narrow ones.
            self._keep_narrow(node)
        else:
            self._widen(node)

    def finish(self) -> Graph:
        return self._draft.finish(
            [self._narrow(n, self._wide[n]) if n in self._wide else n for n in self._graph.outputs]
        )

    def _may_leave_narrow(self, node: Node, read: list[str]) -> bool:
        """Whether it makes an output that nothing else reads, or that extends a narrow cache.

        The readers of any other output get it unrounded, as ORT's do.
        """
        data = (name for name in read if name not in self._graph.constants)
        return not self._outputs.isdisjoint(node.outputs) and (
            self._read.isdisjoint(node.outputs) or any(map(self._is_rounded, data))
        )

    def _visit_cast(self, node: Node) -> None:
        source, result = node.inputs[0], node.outputs[0]
        target = self._graph.types[result].dtype
        if source in self._halves and self._halves[source] == target:
            self.visit(replace(node, op_type="Identity", inputs=(source,), attributes={}))
            return
        if source in self._cast:
            source = self._narrow(source, node)
        if target == DType.FLOAT16:
            self._cast.add(result)
            self._hold_wide(result, node)
            target = DType.FLOAT32
        self._draft.add(node, "Cast", [source], result, to=int(target))

    def _keep_narrow(self, node: Node) -> None:
        inputs, implicit = (
            tuple(self._narrow(name, node) for name in names)
            for names in (node.inputs, node.implicit_inputs)
        )
        self._draft.nodes.append(replace(node, inputs=inputs, implicit_inputs=implicit))

    def _widen(self, node: Node, pasts: tuple[int, ...] = ()) -> None:
        inputs = tuple(
            self._narrow(name, node) if position in pasts else self._widened(name, node)
            for position, name in enumerate(node.inputs)
        )
        has_past = any(name for position, name in enumerate(inputs) if position in pasts)
        presents = node.outputs[1 : 1 + len(pasts)] if has_past else ()
        for name in (self._halves.keys() & node.outputs).difference(presents):
            self._hold_wide(name, node)
        attributes = {key: _widened_attribute(key, x) for key, x in node.attributes.items()}
        if self._divides_narrow(node):
            attributes["precision"] = int(self._halves[node.inputs[1]])
        self._draft.nodes.append(replace(node, inputs=inputs, attributes=attributes))

    def _divides_narrow(self, node: Node) -> bool:
        """From opset 23 on, QuantizeLinear divides in the type of its scale by default."""
        return (
            (node.domain, node.op_type) == ("", "QuantizeLinear")
            and self._graph.opsets[""] >= 23
            and node.inputs[1] in self._halves
            and not node.attributes.get("precision")
        )

    def _hold_wide(self, name: str, producer: Node) -> None:
        self._wide[name] = producer
        self._draft.types[name] = replace(self._graph.types[name], dtype=DType.FLOAT32)

    def _is_rounded(self, name: str) -> bool:
        return name not in self._wide or name in self._cast

    def _narrow(self, name: str, reader: Node) -> str:
        return self._convert(name, self._halves[name], reader) if name in self._wide else name

    def _widened(self, name: str, reader: Node) -> str:
        if name not in self._halves:
            return name
        # A model asks IsInf in order to find out whether the half type has overflowed.
        rounds = reader.op_type == "IsInf" or (
            name in self._cast and _RUN_NARROW_BY_ORT.fullmatch(reader.op_type)
        )
        if name in self._wide and not rounds:
            return name
        return self._convert(self._narrow(name, reader), DType.FLOAT32, reader)

    def _convert(self, name: str, dtype: DType, reader: Node) -> str:
        if (name, dtype) not in self._converted:
            result = self._draft.new_value(name, replace(self._draft.types[name], dtype=dtype))
            self._converted[name, dtype] = result
            self._draft.add(reader, "Cast", [name], result, to=int(dtype))
        return self._converted[name, dtype]


def _widened_attribute(key: str, value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.astype(np.float32) if DType.of(value) in HALVES else value
    return int(DType.FLOAT32) if key in _RESULT_TYPES and value in HALVES else value
