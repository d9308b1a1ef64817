"""A program is a list of steps, each of which fills buffers that no earlier step has read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from omep.compilers.embedded.ir.expr import Buffer, loads, walk
from omep.compilers.embedded.ir.tensor import Shape, Tensor
from omep.graph.symbolic import Size, Sym


class Step:
    def sources(self) -> tuple[Tensor, ...]:
        return ()

    def targets(self) -> tuple[Tensor, ...]:
        return ()

    def own_sizes(self) -> tuple[Size, ...]:
        return ()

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
            yield from tensor.shape
            for node in walk(tensor.expr):
                yield from node.sizes()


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


@dataclass(frozen=True, eq=False)
class MatMul(Step):
    """Three float32 views with the same batch sizes. A pass picks the kernel."""

    target: Tensor
    a: Tensor
    b: Tensor

    def sources(self) -> tuple[Tensor, ...]:
        return (self.a, self.b)

    def targets(self) -> tuple[Tensor, ...]:
        return (self.target,)


@dataclass(frozen=True)
class Out:
    """A view that a tuned kernel writes."""

    tensor: Tensor


@dataclass(frozen=True)
class Epilogue:
    """What a tuned kernel does to each block of its results while the block is in the cache.

    ``Tile`` stands for the result. The last axis is the kernel's columns, the rest its rows.
    """

    value: Tensor
    #: Where the value goes, if it does not replace the result.
    target: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Call(Step):
    """Calls ``omep_<kernel>(rt, &(omep_<kernel>_args){fields})``, of ``kernels/<kernel>.h``.

    A field is a size, a float, a tuple of sizes (an array), a mapping (a struct), a view (its
    address), an ``Out``, an ``Epilogue``, or ``None`` (zero).
    """

    kernel: str
    fields: Mapping[str, Any]
    #: Set if the one ``Out`` is a dense matrix of this many columns, and the kernel has a field
    #: ``epilogue``. The loop that reads the matrix may then move into the kernel.
    columns: Size | None = None
    #: Whether the matrix may become columns of a wider one, whose row is the field ``out_pixel``
    #: or ``c_row``. Such a kernel also has the field ``companion``.
    takes_row_stride: bool = False
    #: Whether the ``Out`` may be left null, for an epilogue with a target of its own.
    hands_over: bool = False

    def _values(self) -> Iterator[Any]:
        pending = list(self.fields.values())
        while pending:
            value = pending.pop()
            if isinstance(value, Mapping | tuple):
                pending += value.values() if isinstance(value, Mapping) else value
            elif isinstance(value, Epilogue):
                pending += [value.value, value.target and Out(value.target)]
            else:
                yield value

    def sources(self) -> tuple[Tensor, ...]:
        return tuple(value for value in self._values() if isinstance(value, Tensor))

    def targets(self) -> tuple[Tensor, ...]:
        return tuple(value.tensor for value in self._values() if isinstance(value, Out))

    def own_sizes(self) -> tuple[Size, ...]:
        return tuple(value for value in self._values() if isinstance(value, Sym))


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
