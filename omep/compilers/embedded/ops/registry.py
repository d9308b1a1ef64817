"""The table of operators. A lowering is its own support check: it raises ``UnsupportedError``."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.tensor import Tensor
from omep.graph.model import DType, Node


@dataclass(frozen=True)
class Operation:
    """A node with its inputs lowered."""

    node: Node
    opset: int
    inputs: tuple[Tensor | None, ...]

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
            raise UnsupportedError(f"{self[position].dtype.name.lower()} is not supported here")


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


#: By domain and type.
OPERATORS: dict[tuple[str, str], Operator] = {}

#: The newest opset whose changes the lowerings follow.
NEWEST_OPSET = 28
OLDEST_OPSET = 7

#: The domain of ORT's own operators.
MICROSOFT = "com.microsoft"


def operator(
    *op_types: str, reads: Reads = Reads.INLINE, domain: str = ""
) -> Callable[[AnyLowering], AnyLowering]:
    def register(lower: AnyLowering) -> AnyLowering:
        for op_type in op_types:
            OPERATORS[domain, op_type] = Operator(lower, reads)
        return lower

    return register
