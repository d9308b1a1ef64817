"""A program is a list of steps, each of which fills buffers that no earlier step has read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from omep.compilers.embedded.ir.expr import Buffer, loads, walk
from omep.compilers.embedded.ir.tensor import Shape, Tensor
from omep.graph.model import DType
from omep.graph.symbolic import Size, Sym


def sizes_of(tensor: Tensor) -> Iterator[Size]:
    """Every size that computing the tensor needs."""
    yield from tensor.shape
    for node in walk(tensor.expr):
        yield from node.sizes()


class Step:
    def sources(self) -> tuple[Tensor, ...]:
        return ()

    def targets(self) -> tuple[Tensor, ...]:
        return ()

    def own_sizes(self) -> tuple[Size, ...]:
        return ()

    def operand_types(self) -> tuple[DType, DType]:
        """What the kernel table is searched by, for a step that needs a kernel."""
        first, second, *_ = self.sources()
        return first.dtype, second.dtype

    def reads(self) -> list[Buffer]:
        found = (load.buffer for tensor in self.sources() for load in loads(tensor.expr))
        return list(dict.fromkeys(found))

    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys(tensor.buffer for tensor in self.targets()))

    def sizes(self) -> Iterator[Size]:
        """Every size that running the step needs."""
        yield from self.own_sizes()
        for buffer in self.writes():
            yield from buffer.sizes
        for tensor in (*self.sources(), *self.targets()):
            yield from sizes_of(tensor)


@dataclass(frozen=True, eq=False)
class _Unary(Step):
    target: Tensor
    value: Tensor

    def sources(self) -> tuple[Tensor, ...]:
        return (self.value,)

    def targets(self) -> tuple[Tensor, ...]:
        return (self.target,)


class Loop(_Unary):
    """Stores the value in a view of the same shape."""


class Softmax(_Unary):
    """Over the last axis. A pass makes it part of an attention kernel, or a loop."""


@dataclass(frozen=True)
class Weights:
    """The right side of a matmul as the model stores it: ``(values - zero) * scale``."""

    #: Of shape (..., K, N); with a block, the flat bytes that hold them.
    values: Tensor
    format: DType
    #: Of shape (K / block, N). In blocks, the zero points are float32 that the scale's type can
    #: hold, and by default the middle of the values' range.
    scale: Tensor | None = None
    zero: Tensor | None = None
    #: The values along K that share a scale.
    block: int = 0
    #: With a block: how many values lie from one to the next along K, and along N.
    strides: tuple[Size, Size] = (0, 0)

    @classmethod
    def plain(cls, values: Tensor) -> Weights:
        return cls(values, values.dtype)

    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(x for x in (self.values, self.scale, self.zero) if x is not None)


@dataclass(frozen=True, eq=False)
class MatMul(Step):
    """``target = (a - a_zero) @ b``, in any types. ``selection/`` picks the kernel.

    Either all three have the same batch axes, or ``b`` and the target are matrices and all the
    leading axes of ``a`` count as rows. The target is a view; the operands need not be.
    """

    target: Tensor
    a: Tensor
    b: Weights
    #: For bytes: an int32 for each row, with size 1 on the axes along which it does not change.
    a_zero: Tensor | None = None
    #: Whether the model lets a float32 ``a`` be quantized to 8 bits.
    may_quantize: bool = False

    def sources(self) -> tuple[Tensor, ...]:
        return (self.a, *self.b.tensors(), *([self.a_zero] if self.a_zero else []))

    def targets(self) -> tuple[Tensor, ...]:
        return (self.target,)

    def operand_types(self) -> tuple[DType, DType]:
        return self.a.dtype, self.b.format

    @property
    def multiplications(self) -> Size:
        return self.target.count * self.a.shape[-1]


@dataclass(frozen=True, eq=False)
class Read(Step):
    """Gives a symbol the value of an integer in memory."""

    symbol: Sym
    element: Tensor

    def sources(self) -> tuple[Tensor, ...]:
        return (self.element,)


@dataclass(frozen=True, eq=False)
class Check(Step):
    """Ends the run with an error unless the condition holds."""

    condition: Size
    #: Never users' text. Each ``{}`` shows one of the values.
    message: str
    values: tuple[Size, ...] = ()
    #: Whether ORT raises InvalidArgument here, rather than Fail.
    invalid_argument: bool = False

    def own_sizes(self) -> tuple[Size, ...]:
        return (self.condition, *self.values)


@dataclass
class Program:
    steps: list[Step]
    #: The region's outputs in order: each has a buffer to itself, dense in this shape.
    outputs: dict[Buffer, Shape]
    #: Steps that read only weights, and so run once, when the session is created.
    preparation: list[Step] = field(default_factory=list)
    #: Padded tokens are "skipped"; or outputs have them "zeroed", or "shown" and so computed.
    padding: str | None = None

    def readers(self) -> dict[Buffer, list[Step | None]]:
        """``None`` stands for the region's caller."""
        readers: dict[Buffer, list[Step | None]] = {buffer: [None] for buffer in self.outputs}
        for step in self.steps:
            for buffer in step.reads():
                readers.setdefault(buffer, []).append(step)
        return readers

    def writers(self) -> dict[Buffer, list[Step]]:
        writers: dict[Buffer, list[Step]] = {}
        for step in self.steps:
            for buffer in step.writes():
                writers.setdefault(buffer, []).append(step)
        return writers

    def replace(self, replacements: Mapping[Step, list[Step]]) -> None:
        self.steps = [new for step in self.steps for new in replacements.get(step, [step])]
