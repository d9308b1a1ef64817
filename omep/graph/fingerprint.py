"""What a graph is, whatever its nodes, values and dimensions are called."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from omep.graph.model import Array, DType, Graph, is_small, is_structural
from omep.graph.weight_facts import bfloat16_scales, tied_tables
from omep.hashing import digest


@dataclass(frozen=True)
class Fingerprint:
    """Kept in parts, so that a cache miss can say which of them changed."""

    wiring: str
    attributes: str
    types: str
    constants: str
    #: The graph's value names, in an order that every graph with this fingerprint shares.
    names: tuple[str, ...]
    #: Users' tuning results lie under this key, so its recipe must never change.
    tuning_key: str

    @property
    def key(self) -> str:
        return digest(self.wiring, self.attributes, self.types, self.constants)


def fingerprint(graph: Graph, *, with_weights: bool = False) -> Fingerprint:
    """Weights count by type and shape alone, unless ``with_weights``."""
    walk = _Walk()
    walk.graph(graph, with_weights)
    parts = (walk.wiring, walk.attributes, walk.types, walk.constants)
    wiring, attributes, types, constants = map(digest, parts)
    tuning_key = digest(wiring, attributes, types, constants)
    facts = [walk.numbers[name] for name in (*tied_tables(graph), *bfloat16_scales(graph))]
    constants = digest(constants, walk.zeros, facts)
    return Fingerprint(wiring, attributes, types, constants, tuple(walk.numbers), tuning_key)


def _content(array: Array) -> object:
    if array.dtype.kind in "OUS":
        return array.shape, array.tolist()
    return (_type_name(array), array.shape, array.tobytes()) if array.size <= 64 else digest(array)


def _type_name(array: Array) -> str:
    # Numpy's own code is the same for all the foreign types of one width.
    return DType.of(array).label if array.dtype.kind == "V" else array.dtype.str


class _Walk:
    def __init__(self) -> None:
        self.numbers = {"": 0}
        self.dimensions: dict[str, str] = {}
        self.wiring: list[Any] = []
        self.attributes: list[Any] = []
        self.types: list[Any] = []
        self.constants: list[Any] = []
        self.zeros: list[int] = []

    def graph(self, graph: Graph, with_weights: bool) -> None:
        seen: dict[str, None] = {}

        def number(names: tuple[str, ...]) -> list[int]:
            seen.update(dict.fromkeys(names))
            return [self.numbers.setdefault(name, len(self.numbers)) for name in names]

        domains = {"", *(node.domain for node in graph.nodes)}
        self.attributes.append(sorted(item for item in graph.opsets.items() if item[0] in domains))
        self.wiring.append(number(graph.inputs))
        for node in graph.nodes:
            values = number(node.inputs), number(node.implicit_inputs), number(node.outputs)
            self.wiring.append((node.domain, node.op_type, values))
            self.attributes.append(
                [(name, self._attribute(node.attributes[name])) for name in sorted(node.attributes)]
            )
        self.wiring.append(number(graph.outputs))
        for name in seen:
            self._value(graph, name, with_weights)

    def _attribute(self, value: Any) -> object:
        if isinstance(value, Graph):
            # Nothing hands a body's constants to a library as data, so they all shape the code.
            self.graph(value, with_weights=True)
            return "graph", len(value.nodes)
        return _content(value) if isinstance(value, np.ndarray) else value

    def _value(self, graph: Graph, name: str, with_weights: bool) -> None:
        number = self.numbers[name]
        if (constant := graph.constants.get(name)) is not None:
            sizes = graph.types[name].shape if DType.of(constant).is_packed else constant.shape
            self.types.append((number, _type_name(constant), sizes))
            if with_weights or is_small(constant):
                self.constants.append((number, _content(constant)))
            elif is_structural(constant):
                self.zeros.append(number)
        elif (known := graph.types.get(name)) is not None:
            shape = None if known.shape is None else [self._size(size) for size in known.shape]
            self.types.append((number, int(known.dtype), shape, known.elements))

    def _size(self, size: int | str | None) -> int | str | None:
        if isinstance(size, str):
            return self.dimensions.setdefault(size, f"d{len(self.dimensions)}")
        return size
