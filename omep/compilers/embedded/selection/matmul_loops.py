"""Matmuls as generated loops: tiny ones, and those of types that no tuned kernel takes."""

from __future__ import annotations

from omep.compilers.embedded.builder import TIE, Builder, storing_cost
from omep.compilers.embedded.ir.arithmetic import cast, constant
from omep.compilers.embedded.ir.steps import MatMul
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.selection.kernel import Kernel
from omep.compilers.embedded.selection.packing import C_FLOATS, as_rows, with_contiguous_rows
from omep.graph import symbolic as sym
from omep.graph.model import DType

#: With a smaller K and N than this, and few rows, a matmul is over before a kernel has begun.
_TINY, _FEW_ROWS = 8, 16
#: With no larger a K than this, writing the results is all the work.
_THIN = 3
_SHORT_DOT = 16
#: Microseconds that a reduction loses on a multiply-add.
_LOSS = 3e-4
_WIDE_TYPES = (DType.FLOAT64, DType.INT32, DType.INT64, DType.UINT32, DType.UINT64)


def _is_tiny(b: Builder, step: MatMul) -> bool:
    k, n = step.b.values.shape[-2:]
    is_thin = sym.highest(k) <= _THIN and sym.lowest(n) >= 2 * b.target.lanes
    # The lanes then run down the rows, which beats summing each row across them.
    is_column = n == 1 and sym.highest(k) <= _SHORT_DOT
    is_small = sym.highest(n) < _TINY and sym.highest(step.target.shape[-2]) <= _FEW_ROWS
    return isinstance(k, int) and k > 0 and (is_thin or is_column or (k <= _TINY and is_small))


def _unrolled_gain(b: Builder, step: MatMul) -> float:
    """ORT writes long rows as fast, but its tiles waste most of their lanes on short ones."""
    is_wide = sym.lowest(step.target.shape[-1]) >= _TINY
    return storing_cost(step.target) * (-TIE / 4 if is_wide else TIE)


def unrolled(b: Builder, step: MatMul) -> Tensor:
    """The product as one expression."""
    a, right, shape = as_rows(b, step.a, step.target), b.in_memory(step.b.values), step.target.shape
    if sym.highest(shape[-1]) >= _TINY:
        right = with_contiguous_rows(b, right)
    right = Tensor(right.shape, cast(right.expr, a.dtype))
    total = Tensor(shape, constant(a.dtype, 0))
    for k in range(sym.hint(right.shape[-2])):
        column, row = a.sliced(-1, k, 1), right.sliced(-2, k, 1)
        total = column.broadcast_to(shape).map("fma", row.broadcast_to(shape).expr, total.expr)
    return total


def _as_reduction(b: Builder, step: MatMul) -> None:
    a, right, rank = as_rows(b, step.a, step.target), b.in_memory(step.b.values), step.target.rank
    space = (*a.shape, step.target.shape[-1])
    columns = a.permuted([*range(rank), None]).broadcast_to(space)
    rows = right.permuted([*range(rank - 2), None, rank - 2, rank - 1])
    total = b.reduce("add", columns.map("mul", rows.expr), [rank - 1])
    b.store(step.target, total.permuted([*range(rank - 1), rank]))


UNROLLED = Kernel(
    "unrolled loop",
    MatMul,
    a=[DType.FLOAT32],
    b=C_FLOATS,
    applies=_is_tiny,
    emit=lambda b, step: b.store(step.target, unrolled(b, step)),
    gain=_unrolled_gain,
)
REDUCTION = Kernel(
    "reduction loop",
    MatMul,
    a=_WIDE_TYPES,
    b=_WIDE_TYPES,
    emit=_as_reduction,
    gain=lambda b, step: -sym.typical_count((*step.target.shape, step.a.shape[-1])) * _LOSS,
)
