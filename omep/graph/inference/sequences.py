"""Follows tensors into sequences and out again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from omep.graph.inference.control_flow import common_type
from omep.graph.model import Node, TensorType


class Sequences:
    def __init__(self) -> None:
        #: For each sequence: one type that fits all its elements, or none if it is empty.
        self._elements: dict[str, list[TensorType | None]] = {}

    def results(self, node: Node, given: Mapping[str, TensorType]) -> dict[str, TensorType]:
        """Notes a sequence that the node makes, or gives the type of a tensor that it takes out."""
        if node.domain or not node.outputs:
            return {}
        result = node.outputs[0]
        held = self._elements.get(node.inputs[0], [None]) if node.inputs else []
        match node.op_type:
            case "SequenceEmpty" | "SequenceErase":
                self._elements[result] = held
            case "SequenceConstruct":
                self._elements[result] = [common_type(*map(given.get, node.inputs))]
            case "SequenceInsert":
                self._elements[result] = [common_type(given.get(node.inputs[1]), *held)]
            case "SplitToSequence":
                has_lengths = len(node.inputs) > 1 and node.inputs[1]
                keeps = has_lengths or node.attributes.get("keepdims", 1)
                whole = common_type(given.get(node.inputs[0]))
                self._elements[result] = [_along(node, whole, 1, 1 if keeps else 0)]
            case "SequenceAt" if held and held[0]:
                return {result: held[0]}
            case "ConcatFromSequence" if held:
                joined = _along(node, held[0], 0 if node.attributes.get("new_axis") else 1, 1)
                return {result: joined} if joined else {}
        return {}


def _along(node: Node, known: TensorType | None, removed: int, added: int) -> TensorType | None:
    """At the node's axis, some sizes give way to unknown ones."""
    if known is None or known.shape is None:
        return None
    rank, axis = len(known.shape) + 1 - removed, node.attributes.get("axis", 0)
    if not -rank <= axis < rank:
        return None
    axis %= rank
    return replace(
        known, shape=(*known.shape[:axis], *[None] * added, *known.shape[axis + removed :])
    )
