"""The kernels for matmuls of bytes with a matrix of bytes, summed in int32.

Neighbours along K share a 32-bit word, which the GEMM driver moves exactly as it moves a float.
"""

from __future__ import annotations

from dataclasses import replace

from omep.compilers.embedded.builder import Builder
from omep.compilers.embedded.ir.arithmetic import cast, compute, constant
from omep.compilers.embedded.ir.calls import Epilogue, Out
from omep.compilers.embedded.ir.expr import Expr, Tile
from omep.compilers.embedded.ir.steps import MatMul
from omep.compilers.embedded.ir.tensor import Tensor, empty
from omep.compilers.embedded.kernels.gemm.calls import Gemm
from omep.compilers.embedded.kernels.qgemm.calls import (
    GROUP,
    LENGTHS,
    SEGMENT,
    BoundedGemm,
    ColumnLimits,
    RowLengths,
)
from omep.compilers.embedded.selection.kernel import Kernel
from omep.compilers.embedded.selection.packing import packed_words, rows_of_words
from omep.graph import symbolic as sym
from omep.graph.model import DType

_BYTES = (DType.UINT8, DType.INT8)
#: Microseconds for a multiply-add: saved where there is an instruction for it, else lost.
_GAIN, _LOSS = 3e-7, 3e-5
#: A smaller matrix does not repay the measuring of each row.
_LEAST_BOUNDED_SIDE = 128
_NO_ZERO = constant(DType.INT32, 0)


def _gain(b: Builder, step: MatMul) -> float:
    return sym.hint(step.multiplications) * (_GAIN if b.target.has_avx2 else -_LOSS)


def _zero(zero: Tensor | None) -> Expr:
    return zero.expr if zero else _NO_ZERO


def _wide(x: Tensor) -> Tensor:
    return Tensor(x.shape, cast(x.expr, DType.INT32))


def _as_int16(b: Builder, step: MatMul) -> None:
    """Widened with the zero points taken off, which is exact for any types of byte."""
    centred = _wide(step.a).map("sub", _zero(step.a_zero))
    a = rows_of_words(b, Tensor(centred.shape, cast(centred.expr, DType.INT16)))
    weights = packed_words(b, _wide(step.b.values).map("sub", _zero(step.b.zero)), 16)
    b.emit(Gemm.packed("qgemm/s16_gemm.c", step.target, a, weights, hands_over=True))


def _retyped(values: Tensor, zero: Expr, dtype: DType) -> tuple[Tensor, Expr]:
    """The same numbers, in the other type of byte."""
    if values.dtype == dtype:
        return values, zero
    flipped = Tensor(values.shape, cast(values.expr, dtype)).map("xor", 128)
    return flipped, compute("add", zero, 128 if dtype == DType.UINT8 else -128)


def _column_sums(b: Builder, weights: Tensor) -> Tensor:
    return b.dense(b.reduce("add", weights, [0]))


def _row_sums(b: Builder, centred: Tensor) -> Tensor:
    return b.dense(b.reduce("add", centred, [centred.rank - 1]))


def _row_lengths(b: Builder, a: Tensor, zero: Tensor) -> Tensor:
    words = sym.floordiv(a.shape[1], 4)
    lengths = empty(DType.UINT16, (a.shape[0], sym.ceildiv(words, SEGMENT), LENGTHS))
    b.emit(RowLengths(a, a.shape[0], words, zero, Out(lengths)))
    return lengths


def _bounded(b: Builder, gemm: Gemm, zero: Tensor, sums: Tensor) -> BoundedGemm:
    panels, words, panel = gemm.b.shape
    limits = empty(DType.UINT16, (panels, sym.ceildiv(words, SEGMENT), LENGTHS))
    totals = empty(DType.INT32, (panels, sym.ceildiv(words, GROUP) + 1, panel))
    b.emit(ColumnLimits(gemm.b, panels, words, zero.expr is _NO_ZERO, Out(limits), Out(totals)))
    zero = b.in_memory(zero)
    return BoundedGemm(gemm, zero, sums, b.once(_row_lengths, gemm.a, zero), limits, totals)


def _as_bytes(b: Builder, step: MatMul, is_bounded: bool = False) -> None:
    """The instruction multiplies the raw bytes, so an epilogue takes the zero points off."""
    a, a_zero = _retyped(step.a, _zero(step.a_zero), DType.UINT8)
    values, b_zero = _retyped(step.b.values, _zero(step.b.zero), DType.INT8)
    a, weights, rank = b.dense(a), _wide(values), a.rank
    rows, packed = b.once(rows_of_words, a), packed_words(b, weights, 8)
    gemm = Gemm.packed("qgemm/u8s8_gemm.c", step.target, rows, packed, hands_over=True)

    def over_result(row: Expr) -> Expr:
        return Tensor(values.shape, row).permuted([*[None] * (rank - 1), 1]).expr

    result = Tensor((*a.shape[:-1], values.shape[1]), Tile(DType.INT32))
    if a_zero is not _NO_ZERO and not is_bounded:
        offset = compute("mul", a_zero, over_result(b.once(_column_sums, weights).expr))
        # A term that all rows share is stored, so that the epilogue has one load for it.
        result = result.map("sub", offset if a_zero.axes else b.in_memory(result.part(offset)).expr)
    if b_zero is not _NO_ZERO:
        sums = b.once(_row_sums, _wide(a).map("sub", a_zero))
        result = result.map("sub", compute("mul", sums.expr, over_result(b_zero)))
    if result.expr.children:
        gemm = replace(gemm, epilogue=Epilogue.of(result))
    if is_bounded:
        b.emit(
            _bounded(b, gemm, Tensor(a.shape, a_zero).permuted([]), b.once(_column_sums, weights))
        )
    else:
        b.emit(gemm)


def _is_worth_bounding(b: Builder, step: MatMul) -> bool:
    k, n = step.b.values.shape
    return (
        b.target.has_avx2
        and not b.target.has_byte_dots
        and not _zero(step.a_zero).axes
        and min(sym.lowest(k), sym.hint(n)) >= _LEAST_BOUNDED_SIDE
    )


# Without VNNI the byte instruction saturates. ORT uses it for uint8 with int8 alone.
ROWS = (
    Kernel(
        "bounded_gemm",
        MatMul,
        a=[DType.UINT8],
        b=[DType.INT8],
        applies=_is_worth_bounding,
        emit=lambda b, step: _as_bytes(b, step, is_bounded=True),
        gain=_gain,
    ),
    Kernel("u8s8_gemm", MatMul, a=[DType.UINT8], b=[DType.INT8], emit=_as_bytes, gain=_gain),
    Kernel(
        "u8s8_gemm, retyped",
        MatMul,
        a=_BYTES,
        b=_BYTES,
        applies=lambda b, step: b.target.has_byte_dots,
        emit=_as_bytes,
        gain=_gain,
    ),
    Kernel("s16_gemm", MatMul, a=_BYTES, b=_BYTES, emit=_as_int16, gain=_gain),
)
