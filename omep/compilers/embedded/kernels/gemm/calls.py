"""The calls of this folder's kernels. Their headers explain the fields."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Self

from omep.compilers.embedded.ir.calls import (
    NOT_IN_C,
    Batch,
    Call,
    Epilogue,
    Macros,
    MatrixCall,
    Out,
    Struct,
)
from omep.compilers.embedded.ir.tensor import Tensor, view
from omep.compilers.embedded.kernels.headers import constants_of
from omep.graph import symbolic as sym
from omep.graph.symbolic import Size

NARROW_VECTORS = constants_of("gemm/narrow_gemm.h")["NARROW_VECTORS"]
MOST_GATHERED = constants_of("gemm/gemm.h")["MOST_GATHERED"]


def _unit_strides(matrices: Tensor) -> tuple[Size, Size]:
    """The strides of the last two axes, with 1 for an axis of size 1."""
    row, column = (1 if matrices.shape[a] == 1 else matrices.strides[a] for a in (-2, -1))
    return row, column


def _bytes(x: Tensor) -> int:
    return x.dtype.bits // 8


@dataclass(frozen=True, eq=False)
class Pack(Call):
    header = "gemm/pack.h"

    to: Out
    from_: Tensor
    row: Size
    column: Size
    depth: Size
    columns: Size

    @classmethod
    def of(cls, packed: Tensor, matrix: Tensor) -> Pack:
        return cls(Out(packed), matrix, *_unit_strides(matrix), *matrix.shape)


@dataclass(frozen=True, eq=False)
class GemmWindows(Struct):
    pixels: Batch
    runs: int
    run_bytes: int
    offsets: tuple[Size, ...]
    is_gathered: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class Gemm(MatrixCall):
    """A call of any function that takes an ``omep_gemm_args``."""

    header = "gemm/gemm.h"

    #: The C file of the function.
    file: str = field(metadata=NOT_IN_C)
    batches: Size
    m: Size
    n: Size
    k: Size
    a: Tensor
    a_batch: Batch
    lda: Size
    windows: GemmWindows | None = None
    b: Tensor
    b_batch: Batch | None = None
    b_stride_k: Size | None = None
    b_stride_n: Size | None = None
    is_cached: bool | None = None
    c: Out | None
    c_batch: Batch
    ldc: Size
    epilogue: Epilogue | None = None
    takes_epilogue: bool = field(default=True, metadata=NOT_IN_C)
    #: Whether C may be left out, for an epilogue that stores another type.
    hands_over: bool = field(default=False, metadata=NOT_IN_C)

    @classmethod
    def packed(
        cls,
        file: str,
        c: Tensor,
        a: Tensor,
        b: Tensor,
        macros: Macros = (),
        hands_over: bool = False,
    ) -> Gemm:
        """Of views with contiguous rows. B is of shape (panels, steps, ...)."""
        return cls(
            file=file,
            macros=macros,
            batches=sym.product(c.shape[:-2]),
            m=c.shape[-2],
            n=c.shape[-1],
            k=b.shape[1],
            a=a,
            a_batch=Batch.of(a, _bytes(a)),
            lda=a.strides[-2] * _bytes(a),
            b=b,
            c=Out(c),
            c_batch=Batch.of(c, _bytes(c)),
            ldc=c.strides[-2] * _bytes(c),
            hands_over=hands_over,
        )

    @classmethod
    def unpacked(cls, file: str, c: Tensor, a: Tensor, b: Tensor, macros: Macros = ()) -> Gemm:
        """B is a view whose rows or columns are contiguous."""
        stride_k, stride_n = (stride * _bytes(b) for stride in _unit_strides(b))
        return replace(
            cls.packed(file, c, a, b, macros),
            k=a.shape[-1],
            b_batch=Batch.of(b, _bytes(b)),
            b_stride_k=stride_k,
            b_stride_n=stride_n,
        )

    @property
    def source(self) -> str:
        return self.file

    def result(self) -> Tensor | None:
        if self.c is None or not (self.takes_epilogue and self.c.tensor.covers_buffer):
            return None
        return view(self.c.tensor.buffer, (self.batches * self.m, self.n))

    def finish(self) -> Epilogue | None:
        return self.epilogue

    def finished(
        self, matrix: Tensor | None, epilogue: Epilogue | None, companion: Tensor | None
    ) -> Self | None:
        if matrix is None:
            return replace(self, c=None, epilogue=epilogue) if self.hands_over else None
        if matrix.is_dense:
            return replace(self, c=Out(matrix), epilogue=epilogue)
        if self.batches != 1:
            return None
        return replace(
            self, c=Out(matrix), ldc=matrix.strides[0] * _bytes(matrix), epilogue=epilogue
        )
