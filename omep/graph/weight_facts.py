"""What the values of block-quantized weights allow. It shapes the code, so fingerprints have it."""

from __future__ import annotations

import numpy as np

from omep.graph.model import Graph
from omep.hashing import digest


def tied_tables(graph: Graph) -> dict[str, str]:
    """For each embedding table that is a copy of MatMulNBits weights, flattened, those weights.

    A language model often ties the two with a Reshape, which ORT folds into a second constant
    before a provider sees the graph.
    """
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


def bfloat16_scales(graph: Graph) -> list[str]:
    """The float32 scales of MatMulNBits that bfloat16 holds exactly.

    All are such if bfloat16 weights were quantized symmetrically.
    """
    names = (n.inputs[2] for n in graph.nodes if n.op_type == "MatMulNBits")
    arrays = {name: graph.constants.get(name) for name in names}
    return [
        name
        for name, scales in arrays.items()
        if scales is not None and scales.dtype == np.float32
        if not np.bitwise_or.reduce(scales.view(np.uint32), axis=None) & 0xFFFF
    ]
