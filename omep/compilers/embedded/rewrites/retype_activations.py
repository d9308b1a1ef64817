"""Gives a quantized layer uint8 where ORT's may saturate, and int8, which is exact, elsewhere."""

from __future__ import annotations

from dataclasses import replace

from omep.compilers.embedded.ops.registry import OMEP
from omep.compilers.embedded.target import Target
from omep.graph.byte_layers import byte_layers, quantized_layers
from omep.graph.draft import Draft
from omep.graph.links import Links
from omep.graph.model import DType, Graph


def retype_activations(graph: Graph, target: Target) -> Graph:
    if not target.may_saturate:
        return graph
    links, draft = Links(graph), Draft(graph)
    layers = set(quantized_layers(links))
    unsigned = byte_layers(links) if graph.byte_layers is None else graph.byte_layers
    for position, node in enumerate(graph.nodes):
        if position not in layers:
            draft.nodes.append(node)
            continue
        to = DType.UINT8 if node.outputs[0] in unsigned else DType.INT8
        x, *others = node.inputs
        retyped = draft.add(node, "Retype", [x], draft.new_value(x, None), OMEP, to=to)
        draft.nodes.append(replace(node, inputs=(retyped, *others)))
    return draft.finish(graph.outputs)
