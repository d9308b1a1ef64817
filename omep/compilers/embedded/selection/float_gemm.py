"""The kernels for matmuls of floats."""

from __future__ import annotations

import math
from dataclasses import replace

from omep.compilers.embedded.builder import Builder, storing_cost
from omep.compilers.embedded.ir.arithmetic import bf16_factor
from omep.compilers.embedded.ir.calls import Macros
from omep.compilers.embedded.ir.steps import MatMul
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.kernels.gemm.calls import NARROW_VECTORS, Gemm
from omep.compilers.embedded.selection.kernel import Kernel
from omep.compilers.embedded.selection.packing import (
    C_FLOATS,
    as_rows,
    has_constant_matrix,
    packed_panels,
    packed_words,
    rows_of_words,
    shared_matrix,
    with_unit_stride,
)
from omep.graph import symbolic as sym
from omep.graph.model import HALVES, DType

#: Microseconds saved on a multiply-add.
_GAIN = 1e-6
#: In a narrow matmul: saved on a row, times the lanes; and saved or lost on each term of a row.
_ROW_GAIN, _TERM_GAIN, _TERM_LOSS = 1e-2, 5e-5, 1e-5
#: With no more columns than this, dot products beat a mostly empty register tile.
_FEW_COLUMNS = 3
_MANY_ROWS, _SHORT_DOT, _FEW_TERMS = 64, 32, 8
#: Microseconds lost on a multiply-add where ORT is about as fast: a tenth of its time.
_TIE_LOSS = 3e-6
#: Microseconds lost on each result: of a tile, and of a short dot product.
_STORE_LOSS, _SHORT_DOT_LOSS = 5e-5, 2e-3
_FLOAT32 = [DType.FLOAT32]


def _gain(b: Builder, step: MatMul) -> float:
    """A loss if the tiles stay half empty, or have only a few terms."""
    is_narrow = sym.highest(step.target.shape[-1]) * step.a.dtype.bits // 32 < b.target.panel
    terms = sym.hint(step.a.shape[-1])
    return (
        sym.typical_count(step.target.shape) * _GAIN * (-terms if is_narrow else terms - _FEW_TERMS)
    )


def _unpacked_gain(b: Builder, step: MatMul) -> float:
    """ORT does the same work as fast, unless B is a few columns that it pads to a vector."""
    k, n = step.b.values.shape[-2:]
    if sym.highest(n) <= _FEW_COLUMNS and has_constant_matrix(b, step):
        return sym.typical_count(step.a.shape) * _TERM_GAIN
    is_short_dot = sym.hint(k) < _SHORT_DOT and sym.hint(n) <= _FEW_COLUMNS
    per_result = _SHORT_DOT_LOSS if is_short_dot else _STORE_LOSS
    return -sym.hint(step.target.count) * per_result - sym.hint(step.multiplications) * _TIE_LOSS


def _narrow_gain(b: Builder, step: MatMul) -> float:
    """It saves on each row, and on each term if it takes two at once. Otherwise those only tie."""
    *rows, columns = map(sym.hint, step.target.shape)
    # Whole panels are what ORT's own tile is made for.
    loss = _TERM_LOSS if columns % (2 * b.target.lanes) else _TIE_LOSS * columns
    per_term = _TERM_GAIN if 2 * columns <= b.target.lanes else -loss
    return math.prod(rows) * (_ROW_GAIN / b.target.lanes + sym.hint(step.a.shape[-1]) * per_term)


def _is_worth_packing(b: Builder, step: MatMul) -> bool:
    return has_constant_matrix(b, step) and sym.highest(step.target.shape[-1]) > _FEW_COLUMNS


def _emit(b: Builder, gemm: Gemm) -> None:
    """An epilogue runs along a row, so on very short rows a loop of its own is faster."""
    b.emit(replace(gemm, takes_epilogue=2 * sym.highest(gemm.n) > b.target.lanes))


def _b_type(step: MatMul) -> Macros:
    return (("B_TYPE", C_FLOATS[step.b.format]),)


def _packed_gemm(
    b: Builder, step: MatMul, file: str, macros: Macros = (), panel: int | None = None
) -> Gemm:
    matrix = shared_matrix(step)
    assert matrix is not None
    a, weights = as_rows(b, step.a, step.target), packed_panels(b, matrix, panel)
    return Gemm.packed(file, step.target, a, weights, macros)


def _is_narrow(b: Builder, step: MatMul) -> bool:
    """With a short K even a few columns are faster in a tile than as dot products."""
    k, n = step.b.values.shape[-2:]
    return (
        shared_matrix(step) is not None
        and isinstance(n, int)
        # A matrix that arrives at run time is packed in each run.
        and (has_constant_matrix(b, step) or sym.hint(step.target.shape[-2]) >= _MANY_ROWS)
        and 0 < n <= NARROW_VECTORS * b.target.lanes
        and (n > _FEW_COLUMNS or sym.highest(k) <= 8 * n)
        and sym.highest(step.target.shape[-2]) >= b.target.tile_rows
    )


def _in_pairs(b: Builder, matrix: Tensor) -> Tensor:
    """A vector for each two rows, which holds both elements of each column side by side."""
    (k, n), half = matrix.shape, b.target.lanes // 2
    pairs = sym.ceildiv(k, 2)
    padded = b.padded(matrix, [(0, 2 * pairs - k), (0, half - n)])
    return b.dense(padded.restrided((1, pairs, half, 2), lambda _: (0, 2 * half, 1, half)))


def _narrow(b: Builder, step: MatMul) -> None:
    matrix, lanes = shared_matrix(step), b.target.lanes
    assert matrix is not None
    k, n = matrix.shape[0], sym.hint(matrix.shape[1])
    packed = (
        b.once(_in_pairs, matrix) if 2 * n <= lanes else packed_panels(b, matrix, n + -n % lanes)
    )
    gemm = Gemm.packed("gemm/narrow_gemm.c", step.target, as_rows(b, step.a, step.target), packed)
    _emit(b, replace(gemm, k=k))


def _in_float64(b: Builder, step: MatMul) -> None:
    gemm = _packed_gemm(b, step, "gemm/f64_gemm.c", panel=b.target.panel // 2)
    b.emit(replace(gemm, n=gemm.n * 2, takes_epilogue=False))


def _suits_float64_tile(b: Builder, step: MatMul) -> bool:
    """A matrix that arrives at run time needs more than a few rows and columns to repay packing."""
    is_large = min(map(sym.highest, step.target.shape[-2:])) >= b.target.tile_rows
    return has_constant_matrix(b, step) or (is_large and shared_matrix(step) is not None)


def _float64_gain(b: Builder, step: MatMul) -> float:
    packing = 0 if has_constant_matrix(b, step) else storing_cost(step.b.values)
    return -sym.hint(step.multiplications) * _TIE_LOSS - packing


def _unpacked(b: Builder, step: MatMul) -> None:
    right = step.b.values
    rows, columns = map(sym.highest, step.target.shape[-2:])
    suits_dots = has_constant_matrix(b, step) or columns <= _FEW_COLUMNS < rows
    if suits_dots and (matrix := shared_matrix(step)):
        right = b.contiguous_along(matrix, 0).broadcast_to(right.shape)
    a, right = as_rows(b, step.a, step.target), with_unit_stride(b, right)
    _emit(b, Gemm.unpacked("gemm/unpacked_gemm.c", step.target, a, right, _b_type(step)))


def _may_round_to_bf16(b: Builder, step: MatMul) -> bool:
    return b.target.multiplies_in_bf16 and step.target.rank == 2 and has_constant_matrix(b, step)


def bf16_bits(x: Tensor) -> Tensor:
    return Tensor(x.shape, bf16_factor(x.expr))


def bf16_gemm(b: Builder, target: Tensor, a: Tensor, weights: Tensor) -> Gemm:
    """``a`` is in memory, as ``bf16_bits`` gives it."""
    packed = packed_words(b, bf16_bits(weights), 16)
    return Gemm.packed("gemm/bf16_gemm.c", target, a, packed, hands_over=True)


def _in_bf16(b: Builder, step: MatMul) -> None:
    b.emit(bf16_gemm(b, step.target, rows_of_words(b, bf16_bits(step.a)), step.b.values))


BF16 = Kernel(
    "bf16_gemm",
    MatMul,
    a=_FLOAT32,
    b=C_FLOATS,
    applies=_may_round_to_bf16,
    emit=_in_bf16,
    gain=lambda b, step: sym.hint(step.multiplications) * _GAIN,
)
ROWS = (
    Kernel(
        "narrow_gemm",
        MatMul,
        a=_FLOAT32,
        b=_FLOAT32,
        applies=_is_narrow,
        emit=_narrow,
        gain=_narrow_gain,
    ),
    Kernel(
        "f32_gemm",
        MatMul,
        a=_FLOAT32,
        b=_FLOAT32,
        applies=_is_worth_packing,
        emit=lambda b, step: _emit(b, _packed_gemm(b, step, "gemm/f32_gemm.c")),
        gain=_gain,
    ),
    Kernel(
        "half_gemm",
        MatMul,
        a=_FLOAT32,
        b=HALVES,
        applies=_is_worth_packing,
        emit=lambda b, step: _emit(b, _packed_gemm(b, step, "gemm/half_gemm.c", _b_type(step))),
        gain=_gain,
    ),
    Kernel("unpacked_gemm", MatMul, a=_FLOAT32, b=C_FLOATS, emit=_unpacked, gain=_unpacked_gain),
    Kernel(
        "f64_gemm",
        MatMul,
        a=[DType.FLOAT64],
        b=[DType.FLOAT64],
        applies=_suits_float64_tile,
        emit=_in_float64,
        gain=_float64_gain,
    ),
)
