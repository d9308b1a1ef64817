"""Keeps the scales of 4-bit weights in bfloat16 where that loses nothing: a tenth less to read."""

from __future__ import annotations

from dataclasses import replace

from omep.compilers.embedded.target import Target
from omep.graph.draft import Draft
from omep.graph.model import DType, Graph
from omep.graph.weight_facts import bfloat16_scales


def narrow_scales(graph: Graph, target: Target) -> Graph:
    exact, draft = set(bfloat16_scales(graph)), Draft(graph)
    for node in graph.nodes:
        if node.op_type == "MatMulNBits" and (scales := node.inputs[2]) in exact:
            for dtype in (DType.BFLOAT16, DType.FLOAT32):
                result = draft.new_value(scales, replace(draft.types[scales], dtype=dtype))
                scales = draft.add(node, "Cast", [scales], result, to=int(dtype))
            node = replace(node, inputs=(*node.inputs[:2], scales, *node.inputs[3:]))
        draft.nodes.append(node)
    return draft.finish(graph.outputs)
