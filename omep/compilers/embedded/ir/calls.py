"""Calls of tuned kernels. Each kernel declares its own beside its C, in ``kernels/*/calls.py``."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, ClassVar, Self

from omep.compilers.embedded.ir.expr import Strided
from omep.compilers.embedded.ir.steps import Step
from omep.compilers.embedded.ir.tensor import Shape, Tensor
from omep.graph.symbolic import Size, Sym

#: As a field's ``metadata``: the compiler needs the field, but C has no such member.
NOT_IN_C = {"in_c": False}

Macros = tuple[tuple[str, int | str], ...]


@dataclass(frozen=True, eq=False)
class Struct:
    """A C struct whose members are this dataclass's fields, less any trailing underscore.

    A member is a size, a float, a tuple of sizes (an array), a ``Struct``, a view (its address),
    an ``Out``, an ``Epilogue``, or ``None`` (zero).
    """

    def members(self) -> dict[str, Any]:
        fields = (field for field in dataclasses.fields(self) if field.metadata.get("in_c", True))
        values = {field.name.rstrip("_"): getattr(self, field.name) for field in fields}
        return {name: value for name, value in values.items() if value is not None}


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

    @classmethod
    def of(cls, value: Tensor, target: Tensor | None = None) -> Epilogue:
        """With as few row axes as can be."""
        shape = [*value.merged_shape(range(value.rank - 1), target or value), value.shape[-1]]
        return cls(value.regrouped(shape), target and target.regrouped(shape))


@dataclass(frozen=True, eq=False)
class Batch(Struct):
    """An ``omep_batch``: turns a row-major position among some sizes into an offset."""

    rank: int
    sizes: Shape
    strides: Shape

    @classmethod
    def over(cls, sizes: Sequence[Size], strides: Sequence[Size]) -> Batch:
        offsets = Tensor(tuple(sizes), Strided(0, tuple(strides), 0))
        merged = offsets.regrouped(offsets.merged_shape(range(offsets.rank)))
        assert isinstance(merged.expr, Strided)
        return cls(merged.rank, merged.shape, merged.expr.strides)

    @classmethod
    def of(cls, matrices: Tensor, scale: int = 1) -> Batch:
        """Of a view whose last two axes are a matrix. Offsets are in elements times the scale."""
        return cls.over(matrices.shape[:-2], [s * scale for s in matrices.strides[:-2]])


@dataclass(frozen=True, eq=False)
class Call(Struct, Step):
    """Calls ``omep_<kernel>(rt, &arguments)``, with itself as the arguments."""

    #: The file of ``kernels/`` that declares the arguments: ``x.h`` has ``omep_x_args``.
    header: ClassVar[str]
    #: With these, the C file is a template. It is built once for each set of values, and names
    #: its function ``FUNCTION``.
    macros: Macros = dataclasses.field(default=(), kw_only=True, metadata=NOT_IN_C)

    @property
    def source(self) -> str:
        """The C file of ``kernels/`` that the function is named for, and built from."""
        return self.header.removesuffix(".h") + ".c"

    @property
    def kernel(self) -> str:
        return "_".join([PurePosixPath(self.source).stem, *(str(x) for _, x in self.macros)])

    @property
    def arguments_type(self) -> str:
        return f"omep_{PurePosixPath(self.header).stem}_args"

    @functools.cached_property
    def _values(self) -> list[Any]:
        """Every member at any depth. Each pass asks for them again."""
        found, pending = [], list(self.members().values())
        while pending:
            value = pending.pop()
            if isinstance(value, Struct | tuple):
                pending += value.members().values() if isinstance(value, Struct) else value
            elif isinstance(value, Epilogue):
                pending += [value.value, value.target and Out(value.target)]
            else:
                found.append(value)
        return found

    def sources(self) -> tuple[Tensor, ...]:
        return tuple(value for value in self._values if isinstance(value, Tensor))

    def targets(self) -> tuple[Tensor, ...]:
        return tuple(value.tensor for value in self._values if isinstance(value, Out))

    def own_sizes(self) -> tuple[Size, ...]:
        return tuple(value for value in self._values if isinstance(value, Sym))


class MatrixCall(Call):
    """A call that computes one matrix block by block, and so can take in the loop that reads it."""

    def result(self) -> Tensor | None:
        """The matrix, if it is the whole of its buffer and an epilogue may follow."""
        raise NotImplementedError

    def finish(self) -> Epilogue | None:
        """The epilogue that it has already, over the matrix."""
        return None

    def finished(
        self, matrix: Tensor | None, epilogue: Epilogue | None, companion: Tensor | None
    ) -> Self | None:
        """The call with another place for its result and another epilogue, if it can take them.

        The matrix has contiguous rows, and is ``None`` if the epilogue has a target of its own.
        The companion lies as the matrix does and is read by the epilogue, so it is worth fetching.
        """
        raise NotImplementedError
