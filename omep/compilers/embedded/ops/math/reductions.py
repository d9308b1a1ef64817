"""Reductions along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from omep.compilers.embedded.builder import TIE, Builder
from omep.compilers.embedded.ir.arithmetic import cast, compute, from_size
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.ops.math.elementwise import FLOATS, WIDE_NUMBERS
from omep.compilers.embedded.ops.registry import Operation, Reads, normal_axes, operator
from omep.graph import symbolic as sym
from omep.graph.model import DType


def mean(b: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Over nothing it is 0, as in ORT."""
    count = sym.maximum(sym.product(x.shape[axis] for axis in axes), 1)
    return b.reduce("add", x, axes).map("div", from_size(count, x.dtype))


def _squares(b: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return b.reduce("add", x.map("mul", x.expr), axes)


_TOTALS: dict[str, Callable[[Builder, Tensor, Sequence[int]], Tensor]] = {
    "ReduceSum": lambda b, x, axes: b.reduce("add", x, axes),
    "ReduceProd": lambda b, x, axes: b.reduce("mul", x, axes),
    "ReduceMean": mean,
    "ReduceSumSquare": _squares,
    "ReduceL1": lambda b, x, axes: b.reduce("add", x.map("abs"), axes),
    "ReduceL2": lambda b, x, axes: _squares(b, x, axes).map("sqrt"),
}


def _axes(b: Builder, op: Operation) -> list[int]:
    axes = op.integers(b, "axes", 1)
    if not axes:
        return [] if op.attribute("noop_with_empty_axes", 0) else list(range(op[0].rank))
    return normal_axes(axes, op[0].rank)


def finish_reduction(op: Operation, result: Tensor, axes: Sequence[int]) -> Tensor:
    if op.attribute("keepdims", 1):
        return result
    return result.permuted([axis for axis in range(result.rank) if axis not in axes])


@operator("ReduceMax", "ReduceMin")
def lower_extreme(b: Builder, op: Operation) -> Tensor:
    x, axes = op[0], _axes(b, op)
    if x.dtype.is_float:
        # ORT spends nothing on NaN.
        b.expect_loss(x, TIE)
    numbers = Tensor(x.shape, cast(x.expr, DType.UINT8)) if x.dtype == DType.BOOL else x
    found = b.reduce(op.type.removeprefix("Reduce").lower(), numbers, axes)
    return finish_reduction(op, Tensor(found.shape, cast(found.expr, x.dtype)), axes)


@operator(*_TOTALS)
def lower_total(b: Builder, op: Operation) -> Tensor:
    op.require_types(*WIDE_NUMBERS)
    x, axes = op[0], _axes(b, op)
    if x.dtype.is_float:
        return finish_reduction(op, _TOTALS[op.type](b, x, axes), axes)
    # As in ORT, integers are totalled as doubles, and a total that does not fit saturates.
    total = _TOTALS[op.type](b, Tensor(x.shape, cast(x.expr, DType.FLOAT64)), axes)
    limits = np.iinfo(x.dtype.numpy)
    fitted = cast(total.map("max", limits.min).expr, x.dtype)
    result = compute("where", total.map("less", limits.max).expr, fitted, limits.max)
    return finish_reduction(op, Tensor(total.shape, result), axes)


@operator("ReduceLogSum")
def lower_log_sum(b: Builder, op: Operation) -> Tensor:
    op.require_types(*FLOATS)
    axes = _axes(b, op)
    return finish_reduction(op, b.reduce("add", op[0], axes).map("log"), axes)


@operator("ReduceLogSumExp", reads=Reads.MEMORY)
def lower_log_sum_exp(b: Builder, op: Operation) -> Tensor:
    op.require_types(*FLOATS)
    axes = _axes(b, op)
    x = b.for_passes(op[0], axes)
    peak = b.reduce("max_number", x, axes)
    shift = compute("where", compute("less", compute("abs", peak.expr), math.inf), peak.expr, 0)
    total = b.reduce("add", x.map("sub", shift).map("exp"), axes)
    return finish_reduction(op, total.map("log").map("add", shift), axes)
