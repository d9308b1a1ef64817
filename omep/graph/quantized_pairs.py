"""The int8 activations that ORT hands to a quantized layer as uint8, on x86 without VNNI.

AVX2 multiplies bytes only as uint8 by int8. ORT therefore converts each QuantizeLinear that has one
DequantizeLinear, and runs a layer between two such pairs on that instruction, which may saturate.
"""

from __future__ import annotations

from dataclasses import replace

from omep.graph.draft import Draft
from omep.graph.links import Links
from omep.graph.model import DType, Graph, Node


def unsigned_activations(links: Links) -> frozenset[str]:
    nodes = enumerate(links.graph.nodes)
    return frozenset(node.inputs[0] for i, node in nodes if _feeds_a_layer_of_bytes(links, i))


def with_whole_pairs(region: Graph) -> Graph:
    """With the halves of such pairs that lie outside it, so that ORT runs it as in the model."""
    links, draft, unsigned = Links(region), Draft(region), region.unsigned or ()

    def through_floats(node: Node, source: str, result: str) -> None:
        node = replace(node, name="")  # ORT refuses two nodes of one name.
        real, same = (draft.new_value(result, None) for _ in range(2))
        draft.add(node, "DequantizeLinear", (source, *node.inputs[1:]), real)
        # Without a node between them, ORT would drop both.
        draft.add(node, "Max", (real,), same)
        draft.add(node, "QuantizeLinear", (same, *node.inputs[1:]), result)

    ends = {
        _quantizer_after(links, links.after[position][0])
        for position, node in enumerate(region.nodes)
        if node.op_type == "DequantizeLinear" and node.inputs[0] in unsigned
    }
    for position, node in enumerate(region.nodes):
        source = node.inputs[0] if node.op_type == "DequantizeLinear" else ""
        if source in unsigned and source in region.inputs:
            through_floats(node, source, inner := draft.new_value(source, None))
            draft.nodes.append(replace(node, inputs=(inner, *node.inputs[1:])))
        elif position in ends and node.outputs[0] in region.outputs:
            inner = draft.new_value(node.outputs[0], None)
            draft.nodes.append(replace(node, outputs=(inner,)))
            through_floats(node, inner, node.outputs[0])
        else:
            draft.nodes.append(node)
    return draft.finish(region.outputs)


def _feeds_a_layer_of_bytes(links: Links, position: int) -> bool:
    """Whether the node ends a converted pair, and a layer between it and another pair follows."""
    if links.op_type(position) != "DequantizeLinear":
        return False
    node = links.graph.nodes[position]
    layer = _only_reader(links, position, "Conv", "Gemm", "MatMul")
    if layer is None or _pair_zero(links, links.producer.get(node.inputs[0])) is None:
        return False
    first, *others = (links.producer.get(name) for name in links.graph.nodes[layer].inputs if name)
    if first != position or any(i is None or links.op_type(i) != node.op_type for i in others):
        return False
    zero = _pair_zero(links, _quantizer_after(links, layer))
    # ORT drops a Relu that quantizing repeats.
    return zero is not None if _only_reader(links, layer, "Relu") is None else zero == -128


def _quantizer_after(links: Links, layer: int) -> int | None:
    relu = _only_reader(links, layer, "Relu")
    return _only_reader(links, layer if relu is None else relu, "QuantizeLinear")


def _only_reader(links: Links, position: int, *op_types: str) -> int | None:
    readers = links.after[position]
    is_output = not links.outputs.isdisjoint(links.graph.nodes[position].outputs)
    is_alone = len(readers) == 1 and not is_output and links.op_type(readers[0]) in op_types
    return readers[0] if is_alone else None


def _pair_zero(links: Links, first: int | None) -> int | None:
    """The zero point of the pair that starts at this node, if ORT converts that pair."""
    if first is None or links.op_type(first) != "QuantizeLinear":
        return None
    second = _only_reader(links, first, "DequantizeLinear")
    # ORT gives each reader a DequantizeLinear of its own.
    if second is None or len(links.after[second]) > 1:
        return None
    zeros = set()
    for node in (links.graph.nodes[first], links.graph.nodes[second]):
        zero = links.graph.constants.get(node.inputs[2]) if len(node.inputs) == 3 else None
        if zero is None or zero.size != 1 or DType.of(zero) != DType.INT8:
            return None
        zeros.add(int(zero.item()))
    return zeros.pop() if len(zeros) == 1 else None
