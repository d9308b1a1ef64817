"""The kernels for matmuls of bytes with a matrix of bytes, summed in int32.

Neighbours along K share a 32-bit word, which the GEMM driver moves exactly as it moves a float.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace

from omep.compilers.embedded.builder import Builder
from omep.compilers.embedded.ir.arithmetic import cast, compute, constant
from omep.compilers.embedded.ir.calls import Epilogue, Out
from omep.compilers.embedded.ir.expr import Expr, Tile
from omep.compilers.embedded.ir.steps import MatMul
from omep.compilers.embedded.ir.tensor import Tensor, empty
from omep.compilers.embedded.ir.windows import Windows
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
from omep.compilers.embedded.selection.packing import packed_byte_pairs, packed_words, rows_of_words
from omep.compilers.embedded.selection.window_rows import (
    can_read_in_place,
    im2col,
    over_windows,
    padded_windows,
    taps_of,
)
from omep.graph import symbolic as sym
from omep.graph.model import DType
from omep.graph.symbolic import Size

_BYTES = (DType.UINT8, DType.INT8)
#: Microseconds for a multiply-add: saved where there is an instruction for it, else lost.
_GAIN, _LOSS = 3e-7, 3e-5
#: Microseconds lost on a row, and on a multiply-add, where the tiles are no better than ORT's.
_ROW_LOSS, _TIE_LOSS = 1e-2, 2e-6
#: The same on a byte of weights that is packed in each run.
_PACKING_LOSS = 2e-4
_NARROW = 32
#: A smaller matrix does not repay the measuring of each row.
_LEAST_BOUNDED_SIDE = 128
_NO_ZERO = constant(DType.INT32, 0)


@dataclass(frozen=True, eq=False)
class ConvMatMul(MatMul):
    """A convolution as a matmul: ``a`` is its images, and a row is a window, by tap and channel."""

    windows: Windows = field(kw_only=True)
    #: An int32 for each column.
    bias: Tensor | None = field(kw_only=True)


def gain_of(b: Builder, multiplications: Size) -> float:
    return sym.hint(multiplications) * (_GAIN if b.target.multiplies_bytes else -_LOSS)


def _gain(b: Builder, step: MatMul) -> float:
    """A loss with few columns or terms, or with weights to pack in each run: ORT is as good."""
    gain, (rows, columns) = gain_of(b, step.multiplications), step.target.shape
    is_narrow = sym.lowest(columns) <= _NARROW or sym.highest(step.a.shape[-1]) <= _NARROW
    if isinstance(step, ConvMatMul) or (b.is_constant(step.b.values) and not is_narrow):
        return gain
    packing = (
        sym.hint(step.a.shape[-1] * columns) * _PACKING_LOSS * (not b.is_constant(step.b.values))
    )
    return (
        min(gain, 0)
        - packing
        - sym.hint(rows) * _ROW_LOSS
        - sym.hint(step.multiplications) * _TIE_LOSS
    )


def _zero(zero: Tensor | None) -> Expr:
    return zero.expr if zero else _NO_ZERO


def _wide(x: Tensor) -> Tensor:
    return Tensor(x.shape, cast(x.expr, DType.INT32))


def _windows(step: MatMul) -> Windows | None:
    """Those of a convolution, unless each is just a row of ``a``."""
    return step.windows if isinstance(step, ConvMatMul) and not step.windows.is_pointwise else None


def _gemm(
    b: Builder,
    file: str,
    step: MatMul,
    a: Tensor,
    fill: Expr,
    packed: Tensor,
    may_point: bool = True,
) -> Gemm:
    """``a`` takes the place of the step's own. A convolution pads it with the fill."""
    if windows := _windows(step):
        windows, padding = (
            replace(windows, images=a),
            Tensor(a.shape, cast(fill, a.dtype)).permuted([]),
        )
        if may_point and can_read_in_place(b, windows):
            padded = padded_windows(b, windows, padding)
            gemm = Gemm.packed(file, step.target, padded.images, packed, hands_over=True)
            return over_windows(b, gemm, padded)
        a = im2col(b, windows, padding)
    return Gemm.packed(file, step.target, b.once(rows_of_words, a), packed, hands_over=True)


def _with_terms(b: Builder, gemm: Gemm, step: MatMul, terms: list[Expr]) -> Gemm:
    """With an epilogue that takes these off the sums, and adds a convolution's bias."""
    rows = step.windows.positions if isinstance(step, ConvMatMul) else step.a.shape[:-1]
    result = Tensor((*rows, step.b.values.shape[1]), Tile(DType.INT32))
    shared = [term for term in terms if term.axes <= {len(rows)}]
    if isinstance(step, ConvMatMul) and step.bias is not None:
        shared.append(compute("neg", step.bias.permuted([None, None, None, 0]).expr))
    if shared:
        # What all rows share is stored, so that the epilogue has one load for it.
        total = functools.reduce(functools.partial(compute, "add"), shared)
        result = result.map("sub", b.in_memory(result.part(total)).expr)
    for term in terms:
        result = result if term in shared else result.map("sub", term)
    return replace(gemm, epilogue=Epilogue.of(result)) if result.expr.children else gemm


def _centred_int16(step: MatMul) -> Tensor:
    """A with its zero point taken off."""
    centred = _wide(step.a).map("sub", _zero(step.a_zero))
    return Tensor(centred.shape, cast(centred.expr, DType.INT16))


def _as_int16(b: Builder, step: MatMul) -> None:
    """Widened with the zero points taken off, which is exact for any types of byte."""
    a = _centred_int16(step)
    weights = packed_words(b, _wide(step.b.values).map("sub", _zero(step.b.zero)), 16)
    b.emit(_with_terms(b, _gemm(b, "qgemm/s16_gemm.c", step, a, _NO_ZERO, weights), step, []))


def _as_int16_by_bytes(b: Builder, step: MatMul) -> None:
    """The weights stay bytes, so an epilogue takes their zero point off."""
    a = b.dense(_centred_int16(step))
    values, zero = retyped(step.b.values, _zero(step.b.zero), DType.INT8)
    gemm = _gemm(b, "qgemm/s16s8_gemm.c", step, a, _NO_ZERO, packed_byte_pairs(b, _wide(values)))
    terms = []
    if zero is not _NO_ZERO:
        zeros = Tensor(values.shape, zero).permuted([*[None] * (a.rank - 1), 1])
        terms.append(compute("mul", b.once(_row_sums, _wide(a), None).expr, zeros.expr))
    b.emit(_with_terms(b, gemm, step, terms))


def _may_wait_for_weights(b: Builder, step: MatMul) -> bool:
    """Whether there may be so few rows that reading the weights takes longer than multiplying."""
    has_few_rows = sym.lowest(step.target.shape[0]) <= b.target.tile_rows
    return has_few_rows and not isinstance(step, ConvMatMul) and b.is_constant(step.b.values)


def retyped(values: Tensor, zero: Expr, dtype: DType) -> tuple[Tensor, Expr]:
    """The same numbers, in the other type of byte."""
    if values.dtype == dtype:
        return values, zero
    flipped = Tensor(values.shape, cast(values.expr, dtype)).map("xor", 128)
    return flipped, compute("add", zero, 128 if dtype == DType.UINT8 else -128)


def _column_sums(b: Builder, weights: Tensor) -> Tensor:
    return b.dense(b.reduce("add", weights, [0]))


def _row_sums(b: Builder, centred: Tensor, windows: Windows | None) -> Tensor:
    sums = b.reduce("add", centred, [centred.rank - 1])
    if windows is None:
        return b.dense(sums)
    taps = taps_of(padded_windows(b, replace(windows, images=sums)))
    return b.dense(b.reduce("add", taps, [3, 4]).permuted([0, 1, 2, 5]))


def _row_lengths(b: Builder, a: Tensor, zero: Tensor) -> Tensor:
    a = b.reshape(a, (sym.product(a.shape[:-1]), a.shape[-1]))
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
    on_arm = b.target.has_arm_dots
    a, a_zero = retyped(step.a, _zero(step.a_zero), DType.INT8 if on_arm else DType.UINT8)
    values, b_zero = retyped(step.b.values, _zero(step.b.zero), DType.INT8)
    weights, rank = _wide(values), a.rank
    if b_zero is not _NO_ZERO:
        a = b.dense(a)
    file = "qgemm/s8s8_gemm.c" if on_arm else "qgemm/u8s8_gemm.c"
    # The lengths of a window are its pixels' only if each of those is whole segments.
    may_point = not is_bounded or sym.hint(a.shape[-1]) % (4 * SEGMENT) == 0
    gemm = _gemm(b, file, step, a, a_zero, packed_words(b, weights, 8), may_point)

    def over_result(row: Expr) -> Expr:
        return Tensor(values.shape, row).permuted([*[None] * (rank - 1), 1]).expr

    terms = []
    if a_zero is not _NO_ZERO and not is_bounded:
        terms.append(compute("mul", a_zero, over_result(b.once(_column_sums, weights).expr)))
    if b_zero is not _NO_ZERO:
        sums = b.once(_row_sums, _wide(a).map("sub", a_zero), _windows(step))
        terms.append(compute("mul", sums.expr, over_result(b_zero)))
    gemm = _with_terms(b, gemm, step, terms)
    if is_bounded:
        b.emit(
            _bounded(b, gemm, Tensor(a.shape, a_zero).permuted([]), b.once(_column_sums, weights))
        )
    else:
        b.emit(gemm)


def _is_worth_bounding(b: Builder, step: MatMul) -> bool:
    k, n = step.b.values.shape
    return (
        b.target.may_saturate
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
        "u8s8_gemm or s8s8_gemm, retyped",
        MatMul,
        a=_BYTES,
        b=_BYTES,
        applies=lambda b, step: b.target.has_byte_dots,
        emit=_as_bytes,
        gain=_gain,
    ),
    Kernel(
        "s16s8_gemm",
        MatMul,
        a=_BYTES,
        b=_BYTES,
        applies=_may_wait_for_weights,
        emit=_as_int16_by_bytes,
        gain=_gain,
    ),
    Kernel("s16_gemm", MatMul, a=_BYTES, b=_BYTES, emit=_as_int16, gain=_gain),
)
