"""Gives a quantized layer its int8 activations as uint8, wherever ORT does."""

from __future__ import annotations

from dataclasses import replace

from omep.compilers.embedded.ops.registry import OMEP
from omep.compilers.embedded.target import Target
from omep.graph.draft import Draft
from omep.graph.links import Links
from omep.graph.model import Graph
from omep.graph.quantized_pairs import unsigned_activations


def unsign_activations(graph: Graph, target: Target) -> Graph:
    if not target.has_avx2 or target.has_byte_dots:
        return graph
    unsigned = unsigned_activations(Links(graph)) if graph.unsigned is None else graph.unsigned
    draft = Draft(graph)
    for node in graph.nodes:
        if node.op_type != "DequantizeLinear" or node.inputs[0] not in unsigned:
            draft.nodes.append(node)
            continue
        x, zero = (
            draft.add(node, "Unsign", [name], draft.new_value(name, None), OMEP)
            for name in node.inputs[::2]
        )
        draft.nodes.append(replace(node, inputs=(x, node.inputs[1], zero)))
    return draft.finish(graph.outputs)
