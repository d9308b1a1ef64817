"""Reads back what shim/describe.c writes down, in the same order."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from omep.graph.model import Array, DType, Graph, Node, TensorType
from omep.provider import abi
from omep.provider.external_data import ExternalData

_INT, _INTS, _FLOAT, _FLOATS, _STRING, _STRINGS, _GRAPH, _TENSOR = range(1, 9)
_DTYPES = {int(dtype): dtype for dtype in DType}


@dataclass(frozen=True)
class NodeHandle:
    #: Good only until the callback returns.
    address: int
    id: int
    #: The provider that already has the node, or ``""``.
    owner: str


@dataclass(frozen=True)
class Scope:
    """A node, and the body of it that holds a graph."""

    node_id: int
    node_name: str
    graph_name: str
    op_type: str


@dataclass(frozen=True)
class Offer:
    """A graph that ONNX Runtime lets the provider choose from."""

    graph: Graph
    handles: tuple[NodeHandle, ...]
    #: ``None`` for the model's own graph. ONNX Runtime shows nothing further out.
    scope: Scope | None
    #: Empty for a model that came as bytes.
    model_path: str


@dataclass(frozen=True)
class Fusion:
    """The node that ONNX Runtime has put in place of a region."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    node_ids: frozenset[int]


@dataclass
class _Values:
    """What has been seen of one graph's values."""

    types: dict[str, TensorType] = field(default_factory=dict)
    constants: dict[str, Array] = field(default_factory=dict)
    #: In order of first mention.
    names: dict[str, None] = field(default_factory=dict)


class _Reader:
    def __init__(self, description: abi.Description) -> None:
        numbers, names, data = (
            abi.view_memory(part.data, part.size)
            for part in (description.numbers, description.names, description.bytes)
        )
        self._numbers = iter(np.frombuffer(numbers, np.int64).tolist())
        self._names = iter(abi.decode(names).split("\0"))
        self._data = data
        self._domains = {""}
        self._external_data = ExternalData("")

    def number(self) -> int:
        number: int = next(self._numbers)
        return number

    def name(self) -> str:
        return next(self._names)

    def numbers(self, count: int) -> list[int]:
        return list(islice(self._numbers, count))

    def names(self, count: int) -> tuple[str, ...]:
        return tuple(islice(self._names, count))

    def model_path(self) -> str:
        self._external_data = ExternalData(path := self.name())
        return path

    def scope(self) -> Scope | None:
        node_id = self.number()
        return Scope(node_id, *self.names(3)) if node_id >= 0 else None

    def graph(self) -> tuple[Graph, tuple[NodeHandle, ...]]:
        count = self.number()
        opsets = dict(zip(self.names(count), self.numbers(count), strict=True))
        values = _Values()
        self._values(values)
        pairs = [self._node(values) for _ in range(self.number())]
        outputs = self._values(values)
        nodes = tuple(node for node, _ in pairs)
        made = {name for node in nodes for name in node.outputs}
        inputs = tuple(n for n in values.names if n not in made and n not in values.constants)
        # ONNX Runtime lists every domain that it knows of.
        opsets = {domain: opsets[domain] for domain in sorted(self._domains) if domain in opsets}
        graph = Graph(nodes, inputs, outputs, values.types, values.constants, opsets)
        return graph, tuple(handle for _, handle in pairs)

    def _node(self, values: _Values) -> tuple[Node, NodeHandle]:
        handle = NodeHandle(self.number(), self.number(), self.name())
        op_type, domain, name = self.names(3)
        domain = "" if domain == "ai.onnx" else domain
        self._domains.add(domain)
        inputs, implicit_inputs, outputs = (self._values(values) for _ in range(3))
        binary = op_type == "EPContext"
        attributes = {self.name(): self._attribute(binary) for _ in range(self.number())}
        attributes.update({self.name(): self.graph()[0] for _ in range(self.number())})
        # ONNX Runtime's order is a hash table's, and the cache key must not depend on it.
        attributes = dict(sorted(attributes.items()))
        return Node(op_type, inputs, outputs, attributes, domain, name, implicit_inputs), handle

    def _values(self, values: _Values) -> tuple[str, ...]:
        return tuple([self._value(values) for _ in range(self.number())])

    def _value(self, values: _Values) -> str:
        name = self.name()
        if not self.number():
            return ""
        declared = self._type()
        is_constant = self.number()
        constant, actual = self._tensor() if is_constant else (None, None)
        offset, location = (self.number(), self.name()) if is_constant else (-1, "")
        if name not in values.names:
            values.names[name] = None
            known = actual or declared
            if known and offset >= 0:
                vetted = constant is not None
                mapped = self._external_data.tensor(known, offset, location, vetted=vetted)
                constant = constant if mapped is None else mapped
            if known and constant is not None:
                values.constants[name] = constant
            if known and (constant is not None or not is_constant):
                values.types[name] = known
        return name

    def _type(self) -> TensorType | None:
        if not (element := self.number()):
            return None
        shape: tuple[int | str | None, ...] | None = None
        if (rank := self.number()) >= 0:
            sizes = zip(self.numbers(rank), self.names(rank), strict=True)
            shape = tuple([size if size >= 0 else name or None for size, name in sizes])
        return TensorType(_DTYPES[element], shape) if element in _DTYPES else None

    def _tensor(self, *, copied: bool = False) -> tuple[Array | None, TensorType | None]:
        if not (element := self.number()):
            return None, None
        shape = self.numbers(self.number())
        address, size = self.numbers(2)
        data = bytes(self._bytes(size)) if copied else abi.view_memory(address, size)
        if (dtype := _DTYPES.get(element)) is None or dtype == DType.STRING:
            return None, None
        array = np.frombuffer(data, dtype.numpy).reshape(dtype.array_shape(shape))
        return array, TensorType(dtype, tuple(shape))

    def _bytes(self, size: int) -> memoryview:
        data, self._data = self._data[:size], self._data[size:]
        return data

    def _attribute(self, binary: bool) -> Any:
        kind = self.number()
        if kind == _TENSOR:
            array, known = self._tensor(copied=True)
            return None if known and known.dtype.is_packed else array
        if (size := self.number()) < 0:
            return None
        data = self._bytes(size)
        if kind == _STRING:
            return data if binary else abi.decode(data)
        if kind == _STRINGS:
            return tuple(abi.decode(data).split("\0")[:-1])
        items = np.frombuffer(data, np.int64 if kind in (_INT, _INTS) else np.float32).tolist()
        return items[0] if kind in (_INT, _FLOAT) else tuple(items)


@contextmanager
def _describe(shim: ctypes.CDLL, function: Any, *objects: int) -> Iterator[_Reader]:
    description = abi.Description()
    try:
        function(ctypes.byref(description), *objects)
        abi.check(shim, description.error)
        yield _Reader(description)
    finally:
        shim.omep_free_description(ctypes.byref(description))


@contextmanager
def read_offer(shim: ctypes.CDLL, graph: int) -> Iterator[Offer]:
    """An EPContext node's strings are memoryviews, which die with the block."""
    with _describe(shim, shim.omep_describe_graph, graph) as reader:
        model_path, scope = reader.model_path(), reader.scope()
        yield Offer(*reader.graph(), scope, model_path)


def read_fusion(shim: ctypes.CDLL, fused_node: int, graph: int) -> Fusion:
    with _describe(shim, shim.omep_describe_fusion, fused_node, graph) as reader:
        name = reader.name()
        inputs, outputs = reader.names(reader.number()), reader.names(reader.number())
        return Fusion(name, inputs, outputs, frozenset(reader.numbers(reader.number())))


def read_config(shim: ctypes.CDLL, session_options: int) -> dict[str, str]:
    with _describe(shim, shim.omep_describe_config, session_options) as reader:
        return {reader.name(): reader.name() for _ in range(reader.number())}
