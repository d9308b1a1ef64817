"""Finds the groups of nodes that become one call each.

A group has one result, and nothing outside it reads the elements of its other values. So the call
can stand where its last node stood.
"""

from __future__ import annotations

import heapq

from omep.graph.links import Links, values_read

_MATMULS = frozenset({"MatMul", "Gemm", "MatMulInteger", "QLinearMatMul"})
WINDOWS = frozenset({"Conv", "ConvTranspose", "MaxPool", "AveragePool"})
#: These read nothing of their input but its shape.
MEASURES = frozenset({"Shape", "Size"})
ELEMENTWISE = frozenset(
    {
        *("Add", "Sub", "Mul", "Div", "Pow", "Sum", "Min", "Max", "Clip", "Where", "IsNaN"),
        *("Abs", "Neg", "Sqrt", "Reciprocal", "Exp", "Erf", "Tanh", "Sigmoid", "Softplus"),
        *("Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Gelu", "Mish", "Swish"),
        *("HardSigmoid", "HardSwish", "Identity", "Cast"),
    }
)
_EPILOGUES = ELEMENTWISE | {"BatchNormalization"}


def find_groups(links: Links) -> list[tuple[int, ...]]:
    """Each heavy operator, with its bias, residual and activation; or a whole attention."""
    finder, groups = _Finder(links), []
    for position, node in enumerate(links.graph.nodes):
        is_heavy = node.op_type in _MATMULS | WINDOWS and not any(node.outputs[1:])
        if is_heavy and position not in finder.taken:
            group = finder.attention(position) or finder.layer(position)
            group += finder.operands(group)
            finder.taken.update(group)
            groups.append(tuple(sorted(group)))
    return groups


class _Finder:
    """Nodes are named by their positions."""

    def __init__(self, links: Links) -> None:
        self._links, self._nodes = links, links.graph.nodes
        self.taken: set[int] = set()

    def layer(self, first: int) -> list[int]:
        group, has_residual = [first], False
        while formula := self._formula(group[-1]):
            if self._other_inputs(group[-1], formula):
                if has_residual or [self._links.op_type(one) for one in formula] != ["Add"]:
                    break
                has_residual = True
            group += formula
        return group

    def attention(self, first: int) -> list[int]:
        """MatMul, Softmax and MatMul, with any scale or mask between them; or nothing."""
        if self._links.op_type(first) != "MatMul":
            return []
        group = [first]
        for op_type in ("Softmax", "MatMul"):
            while formula := self._formula(group[-1]):
                group += formula
            if not (following := self._next(group[-1], op_type)):
                return []
            group += following
        return group + self._next(group[-1], "Transpose")

    def operands(self, group: list[int]) -> list[int]:
        """The nodes that only transpose, scale or dequantize an operand of the group's kernels."""
        constants, found = self._links.graph.constants, []
        pending = [one for one in group if self._links.op_type(one) in _MATMULS | WINDOWS]
        for reader in pending:
            for position in self._links.before[reader]:
                node = self._nodes[position]
                variables = [name for name in values_read(node) if name not in constants]
                is_scale = node.op_type in ("Mul", "Div") and any(
                    name in constants and constants[name].size == 1 for name in node.inputs
                )
                is_weight = node.op_type == "DequantizeLinear" and not variables
                is_free = position not in self.taken and position not in group
                is_cheap = node.op_type == "Transpose" or is_scale or is_weight
                if is_cheap and is_free and self._readers(position) == [reader]:
                    found.append(position)
                    pending.append(position)
        return found

    def _readers(self, position: int) -> list[int] | None:
        """Those that read the elements of its result. ``None`` if that is a region's output."""
        if self._links.outputs.intersection(self._nodes[position].outputs):
            return None
        return [i for i in self._links.after[position] if self._links.op_type(i) not in MEASURES]

    def _next(self, position: int, op_type: str) -> list[int]:
        """Its only reader, if that is free, of this type, and takes it as its first input."""
        match self._readers(position):
            case [reader] if reader not in self.taken and self._links.op_type(reader) == op_type:
                is_first = self._nodes[reader].inputs[0] == self._nodes[position].outputs[0]
                return [reader] if is_first else []
        return []

    def _formula(self, start: int) -> list[int]:
        """The elementwise nodes from a result to where all its uses meet, such as a Gelu's."""
        pending, formula = sorted(self._readers(start) or ()), []
        while pending:
            position = heapq.heappop(pending)
            if position in self.taken or self._links.op_type(position) not in _EPILOGUES:
                break
            formula.append(position)
            if not pending:
                return formula
            if not (readers := self._readers(position)):
                break
            pending = sorted({*pending, *readers})
        return []

    def _other_inputs(self, start: int, formula: list[int]) -> list[str]:
        read, _ = self._links.boundary(formula)
        own = self._nodes[start].outputs
        return [
            name for name in read if name not in own and name not in self._links.graph.constants
        ]
