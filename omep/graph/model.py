"""A plain picture of one ONNX graph.

A warm start reads and hashes the graph and does nothing else with it, so these classes
depend on numpy alone: importing ``onnx`` or ``onnx_ir`` would cost it tens of megabytes.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class DType(enum.IntEnum):
    """The element types that numpy can hold, by their ONNX numbers."""

    FLOAT32 = 1
    UINT8 = 2
    INT8 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    BOOL = 9
    FLOAT16 = 10
    FLOAT64 = 11
    UINT32 = 12
    UINT64 = 13

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(self.name.lower())

    @property
    def is_float(self) -> bool:
        return self in (DType.FLOAT16, DType.FLOAT32, DType.FLOAT64)

    @classmethod
    def of(cls, array: Array) -> DType:
        return cls[array.dtype.name.upper()]


@dataclass(frozen=True)
class TensorType:
    """What is known of a tensor before a run."""

    dtype: DType
    #: ``None`` for an unknown rank. A dynamic size is its name, which is only a hint, or ``None``.
    shape: tuple[int | str | None, ...] | None
    #: For a small integer tensor that holds sizes: those elements that are known, flattened.
    elements: tuple[int | None, ...] | None = None


@dataclass(frozen=True, eq=False)
class Node:
    op_type: str
    #: An omitted optional input or output is ``""``.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: Values are int, float, str, a tuple of one of those, an ``Array``, a ``Graph``, or
    #: ``None`` for a kind that cannot be read.
    attributes: Mapping[str, Any] = field(default_factory=dict)
    domain: str = ""
    name: str = ""
    #: Values of the enclosing scopes that the node's bodies read.
    implicit_inputs: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Graph:
    """A model's graph, the body of an If or a Loop, or a region of either."""

    #: In topological order.
    nodes: tuple[Node, ...]
    #: Everything that arrives at run time: also initializers that a feed may replace, and
    #: values of enclosing scopes.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: A value is missing here if it is no tensor, or its element type is unknown or no ``DType``.
    types: Mapping[str, TensorType]
    #: Read-only views that may die once the session exists: copy what must outlive that.
    constants: Mapping[str, Array]
    #: Version by domain; ONNX's own domain is ``""``.
    opsets: Mapping[str, int]


def is_small(constant: Array) -> bool:
    return constant.size <= (8 if constant.dtype.kind == "f" else 64)


def is_structural(constant: Array) -> bool:
    """Whether a constant's values may shape code, and so belong in the cache key.

    Shapes, axes, pads, scales and epsilons do, and so do the zero points of symmetric
    quantisation. Anything else is a weight, which is data.
    """
    is_list = constant.ndim == 1 and constant.dtype.kind == "i"
    return is_small(constant) or (is_list and not constant.any())
