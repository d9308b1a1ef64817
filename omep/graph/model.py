"""A plain picture of one ONNX graph.

A warm start reads and hashes the graph and does nothing else with it, so these classes
depend on numpy alone: importing ``onnx`` or ``onnx_ir`` would cost it tens of megabytes.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

#: The typical sizes, at which both gains and the costs of boundaries are estimated.
_BATCH, _LENGTH = 2, 96


class DType(enum.IntEnum):
    """ONNX's element types, by their ONNX numbers."""

    #: The width of an element. A string has none.
    bits: int

    def __new__(cls, number: int, bits: int = 0) -> DType:
        member = int.__new__(cls, number)
        member._value_, member.bits = number, bits
        return member

    FLOAT32 = 1, 32
    UINT8 = 2, 8
    INT8 = 3, 8
    UINT16 = 4, 16
    INT16 = 5, 16
    INT32 = 6, 32
    INT64 = 7, 64
    STRING = 8, 0
    BOOL = 9, 8
    FLOAT16 = 10, 16
    FLOAT64 = 11, 64
    UINT32 = 12, 32
    UINT64 = 13, 64
    COMPLEX64 = 14, 64
    COMPLEX128 = 15, 128
    BFLOAT16 = 16, 16
    FLOAT8_E4M3FN = 17, 8
    FLOAT8_E4M3FNUZ = 18, 8
    FLOAT8_E5M2 = 19, 8
    FLOAT8_E5M2FNUZ = 20, 8
    UINT4 = 21, 4
    INT4 = 22, 4
    FLOAT4_E2M1 = 23, 4
    FLOAT8_E8M0FNU = 24, 8
    UINT2 = 25, 2
    INT2 = 26, 2
    FLOAT6_E2M3 = 27, 6
    FLOAT6_E3M2 = 28, 6

    @functools.cached_property
    def label(self) -> str:
        """The name that messages use, such as ``bfloat16``."""
        return self.name.lower()

    @functools.cached_property
    def is_float(self) -> bool:
        return "FLOAT" in self.name

    @property
    def is_packed(self) -> bool:
        """Whether elements share bytes. The first of them takes a byte's lowest bits."""
        return 0 < self.bits < 8

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        """The type of arrays that hold these elements: for a packed type, a byte with its name."""
        if self.is_packed:
            return np.dtype([(self.label, np.uint8)])
        if self.name.startswith(("BFLOAT", "FLOAT8")):
            # Most models have none of these, and should not wait for the import.
            import ml_dtypes

            return cast(np.dtype[Any], np.dtype(getattr(ml_dtypes, self.label)))
        return np.dtype(object if self == DType.STRING else self.label)

    def array_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the array that holds a tensor of this shape: flat, for a packed type."""
        return (-(-math.prod(shape) * self.bits // 8),) if self.is_packed else tuple(shape)

    @staticmethod
    def of(array: Array) -> DType:
        return _dtype_of(array.dtype)


@functools.cache
def _dtype_of(dtype: np.dtype[Any]) -> DType:
    return DType.STRING if dtype.kind in "OUS" else DType[(dtype.names or [dtype.name])[0].upper()]


#: The 16-bit floats.
HALVES = frozenset({DType.FLOAT16, DType.BFLOAT16})
PACKED = frozenset(dtype for dtype in DType if dtype.is_packed)


@dataclass(frozen=True)
class TensorType:
    """What is known of a tensor before a run."""

    dtype: DType
    #: ``None`` for an unknown rank. A dynamic size is its name, which is only a hint, or ``None``.
    shape: tuple[int | str | None, ...] | None
    #: For a small integer tensor that holds sizes: those elements that are known, flattened.
    elements: tuple[int | None, ...] | None = None

    @property
    def typical_shape(self) -> tuple[int, ...]:
        """A guess for estimates: a dynamic first size is a small batch, and others are lengths."""
        shape = (None, None) if self.shape is None else self.shape
        return tuple(
            size if isinstance(size, int) else _BATCH if axis == 0 and len(shape) > 1 else _LENGTH
            for axis, size in enumerate(shape)
        )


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
    #: In a rewritten graph: the position of the original node that this one stands for.
    origin: int = -1


@dataclass(frozen=True, eq=False)
class Graph:
    """A model's graph, the body of an If or a Loop, or a region of either."""

    #: In topological order.
    nodes: tuple[Node, ...]
    #: Everything that arrives at run time: also initializers that a feed may replace, and
    #: values of enclosing scopes.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: A value is missing here if it is no tensor, or its element type is unknown.
    types: Mapping[str, TensorType]
    #: Read-only views that may die once the session exists: copy what must outlive that.
    #: One of a packed type is flat, and ``types`` has its shape. None holds strings.
    constants: Mapping[str, Array]
    #: Version by domain; ONNX's own domain is ``""``.
    opsets: Mapping[str, int]
    #: Whether it is a region with an output that nodes outside it read.
    is_inner: bool = False
    #: For a region: the ``byte_layers`` of the whole graph, which nodes outside it help decide.
    byte_layers: frozenset[str] | None = None
    #: Whether its caller has proved that the inputs' sizes of one name are equal.
    has_proven_names: bool = False


def is_small(constant: Array) -> bool:
    dtype = DType.of(constant)
    return not dtype.is_packed and constant.size <= (8 if dtype.is_float else 64)


def is_structural(constant: Array) -> bool:
    """Whether a constant's values may shape code, and so belong in the cache key.

    Shapes, axes, pads, scales and epsilons do, and so do the zero points of symmetric
    quantisation. Anything else is a weight, which is data.
    """
    is_list = constant.ndim == 1 and constant.dtype.kind == "i"
    return is_small(constant) or (is_list and not constant.any())
