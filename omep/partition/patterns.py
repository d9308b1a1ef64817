"""The groups of nodes that ORT runs as one kernel, and loses if a region takes part of them.

The patterns are loose on purpose: they only matter where one of their nodes stays on ORT, and
there doubt should favour ORT.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass

from omep.graph.links import Links
from omep.graph.model import DType
from omep.partition.costs import for_speed
from omep.partition.regions import DisjointSets

_ACTIVATIONS = "Relu LeakyRelu Sigmoid Tanh HardSigmoid HardSwish Clip"
_KEEPS_BLOCKED_LAYOUT = frozenset(
    f"{_ACTIVATIONS} Add Sum Mul Concat Resize Upsample BatchNormalization "
    "QuantizeLinear DequantizeLinear MaxPool AveragePool GlobalMaxPool GlobalAveragePool "
    "QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu QLinearConcat "
    "QLinearGlobalAveragePool".split()
)
_MULTIPLYING = frozenset({"Conv", "Gemm", "MatMul", "QGemm", "QLinearConv", "QLinearMatMul"})
_POOLS = frozenset({"MaxPool", "AveragePool", "QLinearAveragePool"})


@dataclass(frozen=True)
class Pattern:
    """Each step outward from the anchor lists the op types that may stand there."""

    name: str
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()


_FUSIONS = {
    "MatMul": Pattern("MatMul and its bias or scale", ("Transpose",), ("Add Mul Div",)),
    "Gemm": Pattern("Gemm and its activation", after=(_ACTIVATIONS,)),
    "Conv": Pattern("Conv and its epilogue", after=(f"Add {_ACTIVATIONS}", _ACTIVATIONS)),
    "MatMulInteger": Pattern("quantized MatMul", after=("Cast", "Mul", "Add")),
    "DynamicQuantizeLinear": Pattern("quantized MatMul", after=("MatMulInteger Mul",)),
    "Softmax": Pattern("attention", ("Add Div Mul Where MatMul",) * 4, ("MatMul",)),
    "Gelu": Pattern("Gelu and its bias", ("Add",)),
    "Erf": Pattern("Gelu", ("Div Mul",), ("Add", "Mul", "Mul")),
    "Tanh": Pattern("Gelu", ("Mul", "Add Mul", "Add Mul", "Pow Mul"), ("Add", "Mul", "Mul")),
    "Sigmoid": Pattern("Sigmoid and its product", after=("Mul",)),
    "LayerNormalization": Pattern("LayerNorm and its residual", ("Add",)),
    "ReduceMean": Pattern("LayerNorm", ("Pow",), ("Sub", "Pow Div")),
    "Sqrt": Pattern("LayerNorm", ("Add", "ReduceMean"), ("Div Reciprocal", "Mul", "Add Mul")),
}


@dataclass(frozen=True)
class Group:
    name: str
    nodes: list[int]
    #: If one of these stays on ORT, all do. By default, if any node does.
    anchors: list[int] | None = None


def fused_groups(links: Links) -> list[Group]:
    """Patterns that share a node are one group."""
    sets = DisjointSets()
    names: dict[int, str] = {}
    for anchor, node in enumerate(links.graph.nodes):
        if pattern := _FUSIONS.get(node.op_type):
            for member in _members(links, anchor, pattern):
                sets.join(member, anchor)
                names[anchor] = names[member] = pattern.name
    return [Group(names[nodes[-1]], nodes) for nodes in sets.sets(sorted(names))]


def _members(links: Links, anchor: int, pattern: Pattern) -> Iterator[int]:
    edge = [anchor]
    for step in pattern.before:
        producers = (producer for index in edge for producer in links.before[index])
        edge = [
            producer
            for producer in producers
            if links.op_type(producer) in step.split() and len(links.after[producer]) == 1
        ]
        yield from edge
    edge = [anchor]
    for step in pattern.after:
        edge = list({reader: None for index in edge for reader in links.after[index]})
        if not all(links.op_type(reader) in step.split() for reader in edge):
            return
        yield from edge


def quantized_groups(links: Links) -> list[Group]:
    """Each operator with the DequantizeLinear before it and the QuantizeLinear after it."""
    sets = DisjointSets()
    members: set[int] = set()
    for source, node in enumerate(links.graph.nodes):
        if node.op_type != "DequantizeLinear":
            continue
        for operator in links.after[source]:
            for member in (operator, *_quantizers(links, operator)):
                sets.join(member, source)
                members.update((member, source))
    return [Group("a quantized operator", nodes) for nodes in sets.sets(sorted(members))]


def _quantizers(links: Links, operator: int) -> Iterator[int]:
    for reader in links.after[operator]:
        if links.op_type(reader) == "QuantizeLinear":
            yield reader
        elif links.op_type(reader) in ("Relu", "Clip"):
            for last in links.after[reader]:
                if links.op_type(last) == "QuantizeLinear":
                    yield from (reader, last)


def quantized_networks(links: Links) -> list[Group]:
    """The layers that hand each other quantized tensors, anchored by the costly ones.

    ORT converts such a network as a whole, to unsigned bytes and to channels last. A layer at a
    cut misses that and may run in float32, which costs more than the other nodes could gain.
    """
    sets, types = DisjointSets(), links.graph.types
    for group in quantized_groups(links):
        for member in group.nodes:
            sets.join(member, group.nodes[0])
    for name, producer in links.producer.items():
        is_bytes = name in types and types[name].dtype in (DType.INT8, DType.UINT8)
        if is_bytes or links.op_type(producer) == "QuantizeLinear":
            for reader in links.readers.get(name, ()):
                sets.join(reader, producer)
    return [
        Group("a quantized network", nodes, _costly_layers(links, nodes))
        for nodes in sets.sets(range(len(links.before)))
        if len(nodes) > 1
    ]


def _costly_layers(links: Links, nodes: list[int]) -> list[int]:
    """Those that multiply, and the pools before a convolution, which are slow channels first."""
    last = max((i for i in nodes if links.op_type(i) in ("Conv", "QLinearConv")), default=0)
    return [
        index
        for index in nodes
        if links.op_type(index) in _MULTIPLYING or (links.op_type(index) in _POOLS and index < last)
    ]


def blocked_layout_followers(links: Links, left: Container[int]) -> Mapping[int, str]:
    """The nodes that ORT keeps in NCHWc layout, or NHWC for bytes, after a Conv of its own."""
    blocked: set[int] = set()
    followers = {}
    for index, node in enumerate(links.graph.nodes):
        if node.op_type in ("Conv", "QLinearConv") and index in left:
            kernel = links.graph.constants.get(node.inputs[1])
            sources = {node.op_type, *map(links.op_type, links.before[index])}
            is_quantized = not sources.isdisjoint(("QLinearConv", "DequantizeLinear"))
            if is_quantized or (kernel is not None and kernel.ndim == 4):
                blocked.add(index)
        elif node.op_type in _KEEPS_BLOCKED_LAYOUT and not blocked.isdisjoint(links.before[index]):
            blocked.add(index)
            if index not in left:
                followers[index] = for_speed("ORT keeps it in the blocked layout of its Conv")
    return followers
