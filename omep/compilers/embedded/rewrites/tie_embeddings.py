"""Gathers a tied embedding from the last matmul's weights, so that they are held once."""

from __future__ import annotations

from dataclasses import replace

from omep.compilers.embedded.target import Target
from omep.graph.draft import Draft
from omep.graph.model import Graph
from omep.graph.weight_facts import tied_tables


def tie_embeddings(graph: Graph, target: Target) -> Graph:
    ties, draft = tied_tables(graph), Draft(graph)
    for node in graph.nodes:
        if node.op_type == "GatherBlockQuantized" and (table := node.inputs[0]) in ties:
            flat = draft.new_value(table, graph.types.get(table))
            draft.add(node, "Flatten", [ties[table]], flat, axis=1)
            node = replace(node, inputs=(flat, *node.inputs[1:]))
        draft.nodes.append(node)
    return draft.finish(graph.outputs)
