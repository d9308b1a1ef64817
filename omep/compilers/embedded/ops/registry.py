"""The table of operators. A lowering is its own support check: it raises ``UnsupportedError``."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.tensor import Tensor
from omep.graph.model import DType, Node

#: The types that generated code computes in. An operator takes others only if it ``accepts`` them.
COMPUTED = frozenset(
    {DType.BOOL, DType.FLOAT32, DType.FLOAT64}
    | {DType[f"{sign}INT{bits}"] for sign in ("", "U") for bits in (8, 16, 32, 64)}
)


@dataclass(frozen=True)
class PackedConstant:
    """A constant whose elements share bytes, row-major with no padding, as ONNX stores it."""

    dtype: DType
    shape: tuple[int, ...]
    #: A flat view of uint8. Element 0 is in the lowest bits of byte 0.
    data: Tensor


@dataclass(frozen=True)
class Operation:
    """A node with its inputs lowered."""

    node: Node
    opset: int
    inputs: tuple[Tensor | None, ...]
    #: The inputs of packed types, by position. They are no tensors, so ``op[position]`` declines.
    packed: Mapping[int, PackedConstant] = field(default_factory=dict)
    #: Whether a result leaves the region, and so has to end up row-major.
    is_output: bool = False

    @property
    def type(self) -> str:
        return self.node.op_type

    @property
    def present(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor is not None]

    def __getitem__(self, position: int) -> Tensor:
        tensor = self.optional(position)
        if tensor is None:
            raise UnsupportedError(f"input {position} is missing")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        if position in self.packed:
            raise UnsupportedError(f"{self.packed[position].dtype.label} is not supported here")
        return self.inputs[position] if position < len(self.inputs) else None

    def wants(self, output: int) -> bool:
        return output < len(self.node.outputs) and bool(self.node.outputs[output])

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes.get(name, default)

    def axis(self, rank: int, default: int) -> int:
        """The ``axis`` attribute, counted from the front."""
        return normal_axes([self.attribute("axis", default)], rank)[0]

    def integers(self, b: Builder, name: str, position: int) -> list[int] | None:
        """A list that older opsets hold as an attribute and newer ones as an input."""
        if (tensor := self.optional(position)) is not None:
            return b.integers(tensor, name)
        values = self.attribute(name)
        return None if values is None else list(values)

    def require_types(self, *dtypes: DType, position: int = 0) -> None:
        if self[position].dtype not in dtypes:
            raise UnsupportedError(f"{self[position].dtype.label} is not supported here")


def normal_axes(axes: Sequence[int], rank: int) -> list[int]:
    result = [axis % rank for axis in axes if -rank <= axis < rank]
    if len(set(result)) < len(axes):
        raise UnsupportedError(f"axes {list(axes)} do not fit rank {rank}")
    return result


class Reads(enum.Enum):
    """How an operator takes its inputs, which decides whether they are stored first."""

    #: As expressions, which become part of its own.
    INLINE = enum.auto()
    #: From memory, or in pieces.
    MEMORY = enum.auto()
    #: Only their shapes.
    SHAPE = enum.auto()


Lowering = Callable[[Builder, Operation], Tensor | Sequence[Tensor | None]]
AnyLowering = TypeVar("AnyLowering", bound=Lowering)


@dataclass(frozen=True)
class Operator:
    lower: Lowering
    reads: Reads
    #: The types that its inputs may have.
    types: frozenset[DType]


#: By domain and type.
OPERATORS: dict[tuple[str, str], Operator] = {}

#: The newest opset whose changes the lowerings follow.
NEWEST_OPSET = 28
OLDEST_OPSET = 7

#: The domain of ORT's own operators.
MICROSOFT = "com.microsoft"
#: The domain of the operators that only rewrites make.
OMEP = "omep"


def operator(
    *op_types: str, reads: Reads = Reads.INLINE, domain: str = "", accepts: Collection[DType] = ()
) -> Callable[[AnyLowering], AnyLowering]:
    """Register a lowering. ``accepts`` names the input types that it knows beyond ``COMPUTED``."""

    def register(lower: AnyLowering) -> AnyLowering:
        for op_type in op_types:
            OPERATORS[domain, op_type] = Operator(lower, reads, COMPUTED.union(accepts))
        return lower

    return register
