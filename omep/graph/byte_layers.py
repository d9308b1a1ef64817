"""The layers between DequantizeLinear and QuantizeLinear nodes that ORT runs on uint8, on x86.

AVX2 multiplies bytes only as uint8 by int8, which may saturate. ORT turns each int8 QuantizeLinear
that has one DequantizeLinear into uint8. It runs a layer on that instruction if the layer then has
uint8 around it, and any other layer exactly.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from omep.graph.draft import Draft
from omep.graph.links import Links
from omep.graph.model import Array, DType, Graph, Node


def quantized_layers(links: Links) -> list[int]:
    """The positions of those whose input and weights are both dequantized."""
    return [
        position
        for position, node in enumerate(links.graph.nodes)
        if node.op_type in ("Conv", "Gemm", "MatMul")
        and all(_dequantizer(links, name) for name in node.inputs[:2])
    ]


def byte_layers(links: Links) -> frozenset[str]:
    """By the names of their results."""
    layers = (layer for layer in quantized_layers(links) if _runs_on_uint8(links, layer))
    return frozenset(links.graph.nodes[layer].outputs[0] for layer in layers)


def with_whole_pairs(region: Graph) -> Graph:
    """With the outer halves of those layers' pairs, so that ORT runs it as in the model."""
    links, draft = Links(region), Draft(region)
    layers = [links.producer[name] for name in region.byte_layers or () if name in links.producer]
    starts = {links.producer[region.nodes[layer].inputs[0]] for layer in layers}
    ends = {reader for layer in layers for reader in links.after[_last_of(links, layer)]}

    def through_floats(node: Node, source: str, result: str) -> None:
        node = replace(node, name="")  # ORT refuses two nodes of one name.
        real, same = (draft.new_value(result, None) for _ in range(2))
        draft.add(node, "DequantizeLinear", (source, *node.inputs[1:]), real)
        # Without a node between them, ORT would drop both.
        draft.add(node, "Max", (real,), same)
        draft.add(node, "QuantizeLinear", (same, *node.inputs[1:]), result)

    for position, node in enumerate(region.nodes):
        if position in starts and (source := node.inputs[0]) in region.inputs:
            through_floats(node, source, inner := draft.new_value(source, None))
            draft.nodes.append(replace(node, inputs=(inner, *node.inputs[1:])))
        elif position in ends and _is_quantizer(node) and node.outputs[0] in region.outputs:
            inner = draft.new_value(node.outputs[0], None)
            draft.nodes.append(replace(node, outputs=(inner,)))
            through_floats(node, inner, node.outputs[0])
        else:
            draft.nodes.append(node)
    return draft.finish(region.outputs)


def _is_quantizer(node: Node) -> bool:
    return node.op_type == "QuantizeLinear"


def _dequantizer(links: Links, name: str) -> Node | None:
    node = links.graph.nodes[links.producer[name]] if name in links.producer else None
    return node if node and node.op_type == "DequantizeLinear" else None


def _runs_on_uint8(links: Links, layer: int) -> bool:
    node = links.graph.nodes[layer]
    source, bias = _dequantizer(links, node.inputs[0]), "".join(node.inputs[2:])
    if not (source and _ends_up_uint8(links, source.inputs[0], source)):
        return False
    if bias and any(node.attributes.get(factor, 1) != 1 for factor in ("alpha", "beta")):
        return False
    has_float_bias, last = bool(bias) and not _dequantizer(links, bias), _last_of(links, layer)
    if last != layer and not _is_dropped(links, last):
        return False
    if not any(_is_quantizer(links.graph.nodes[reader]) for reader in links.after[last]):
        # Only matrix products have kernels that give floats.
        return node.op_type != "Conv" and not has_float_bias
    # Before a QuantizeLinear, ORT quantizes a constant bias itself.
    if has_float_bias and np.ndim(links.graph.constants.get(bias, 0)) != 1:
        return False
    quantizer = _only_reader(links, last, "QuantizeLinear")
    return quantizer is not None and _ends_up_uint8(links, quantizer.outputs[0], quantizer)


def _last_of(links: Links, layer: int) -> int:
    """The layer, or a Relu or Clip between it and one other node."""
    if not _only_reader(links, layer, "Relu", "Clip"):
        return layer
    (clip,) = links.after[layer]
    return clip if _only_reader(links, clip) else layer


def _is_dropped(links: Links, position: int) -> bool:
    """Whether a QuantizeLinear after a Relu or a Clip has its effect anyway."""
    clip, quantizer = links.graph.nodes[position], _only_reader(links, position, "QuantizeLinear")
    if quantizer is None:
        return False
    scale, zero, low, high = (_number(links, n, at) for n in (quantizer, clip) for at in (1, 2))
    if scale is None or zero is None or zero.dtype.kind not in "iu":
        return False
    limits, slack = np.iinfo(zero.dtype), np.finfo(np.float32).eps
    if clip.op_type == "Relu":
        return bool(zero == limits.min)
    lowest, highest = (scale * np.float32(end - int(zero)) for end in (limits.min, limits.max))
    cuts_low = low is not None and low - lowest > slack
    cuts_high = high is not None and highest - high > slack
    return not (cuts_low or cuts_high)


def _ends_up_uint8(links: Links, name: str, user: Node) -> bool:
    """Whether the bytes that a node makes or reads are uint8, or in a pair that ORT converts."""
    zero = _number(links, user, 2)
    if zero is None or zero.dtype != np.int8:
        known = links.graph.types.get(name)
        return known.dtype == DType.UINT8 if known else zero is None or zero.dtype == np.uint8
    first = links.producer.get(name)
    if first is None or not _is_quantizer(links.graph.nodes[first]):
        return False
    second = _only_reader(links, first, "DequantizeLinear")
    # ORT gives each reader a DequantizeLinear of its own.
    if second is None or len(links.after[links.after[first][0]]) > 1:
        return False
    return all(_number(links, node, 2) == zero for node in (links.graph.nodes[first], second))


def _only_reader(links: Links, position: int, *op_types: str) -> Node | None:
    """Of one of these types, if any are given."""
    readers = links.after[position]
    if len(readers) != 1 or not links.outputs.isdisjoint(links.graph.nodes[position].outputs):
        return None
    reader = links.graph.nodes[readers[0]]
    return reader if reader.op_type in op_types or not op_types else None


def _number(links: Links, node: Node, at: int) -> Array | None:
    """The input, if it is one constant."""
    value = links.graph.constants.get(node.inputs[at]) if at < len(node.inputs) else None
    return value.reshape(()) if value is not None and value.size == 1 else None
