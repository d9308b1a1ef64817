"""Finds quantized embedding tables that are a copy of a matmul's weights.

A language model often ties the two, with a Reshape between them. ORT folds that into a second
constant before a provider sees the graph.
"""

from __future__ import annotations

from omep.graph.model import Graph
from omep.hashing import digest


def tied_tables(graph: Graph) -> dict[str, str]:
    """For each such table, the MatMulNBits weights that give it when they are flattened."""
    by_scales = {n.inputs[2]: n.inputs[1] for n in graph.nodes if n.op_type == "MatMulNBits"}
    ties = {}
    for node in graph.nodes:
        if node.op_type != "GatherBlockQuantized" or node.inputs[2] not in by_scales:
            continue
        names = node.inputs[0], by_scales[node.inputs[2]]
        table, weights = map(graph.constants.get, names)
        if table is None or weights is None or weights.ndim != 3 or not weights.size:
            continue
        if digest(table) == digest(weights.reshape(len(weights), -1)):
            ties[names[0]] = names[1]
    return ties
