"""Graphs so large or deep that compiling them would keep the user waiting."""

from __future__ import annotations

from omep.graph.links import bodies
from omep.graph.model import Graph

MOST_NODES = 20_000
DEEPEST_NESTING = 8


def over_limit(nodes: int, depth: int) -> str | None:
    """Why such a graph stays on ORT. ``depth`` counts the bodies around it, itself included."""
    if nodes > MOST_NODES:
        return f"the graph has more than {MOST_NODES:,} nodes, which is omep's limit"
    if depth > DEEPEST_NESTING:
        return f"the model nests bodies more than {DEEPEST_NESTING} deep, which is omep's limit"
    return None


def graph_over_limit(graph: Graph, depth: int = 0) -> str | None:
    nodes, level = 0, [graph]
    while level:
        nodes += sum(len(body.nodes) for body in level)
        if reason := over_limit(nodes, depth):
            return reason
        level = [inner for body in level for node in body.nodes for inner in bodies(node)]
        depth += 1
    return None
