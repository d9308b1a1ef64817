"""Types for the results of a declined node, from what the compiler knows of its inputs.

ORT loses ranks at a computed Reshape and at many operators, and nothing after could be compiled.
"""

from __future__ import annotations

from collections.abc import Mapping

from omep.graph.inference.control_flow import BodyTypes, if_results, loop_results
from omep.graph.inference.rules import results_by_rule
from omep.graph.inference.sequences import Sequences
from omep.graph.model import Graph, Node, TensorType


class ShapeInference:
    """Takes the declined nodes of one graph, in order. ``body_types`` surveys a body."""

    def __init__(self, graph: Graph, body_types: BodyTypes) -> None:
        self._graph, self._body_types = graph, body_types
        self._sequences = Sequences()

    def results(self, node: Node, given: Mapping[str, TensorType]) -> dict[str, TensorType]:
        """Only for the results whose rank can be told. ``given`` covers what bodies read too."""
        if node.domain == "" and node.op_type == "If":
            return if_results(node, given, self._body_types)
        if node.domain == "" and node.op_type == "Loop":
            return loop_results(node, given, self._body_types)
        # Importing onnx is slow, and most models never get here.
        from omep.graph.inference.schemas import results_by_schema

        return (
            self._sequences.results(node, given)
            or results_by_schema(node, self._graph, given)
            or results_by_rule(node, self._graph, given)
        )
