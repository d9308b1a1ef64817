"""Reductions along axes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from omep.compilers.embedded.builder import Builder
from omep.compilers.embedded.ir.arithmetic import cast, compute, from_size
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.ops.elementwise import FLOATS
from omep.compilers.embedded.ops.registry import Operation, Reads, normal_axes, operator
from omep.graph import symbolic as sym
from omep.graph.model import DType

_PLAIN = {"ReduceSum": "add", "ReduceProd": "mul", "ReduceMax": "max", "ReduceMin": "min"}


def mean(b: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Over nothing it is 0, as in ORT."""
    count = sym.maximum(sym.product(x.shape[axis] for axis in axes), 1)
    divide = "div" if x.dtype.is_float else "quotient"
    return b.reduce("add", x, axes).map(divide, from_size(count, x.dtype))


def _axes(b: Builder, op: Operation) -> list[int]:
    axes = op.integers(b, "axes", 1)
    if not axes:
        return [] if op.attribute("noop_with_empty_axes", 0) else list(range(op[0].rank))
    return normal_axes(axes, op[0].rank)


def finish_reduction(op: Operation, result: Tensor, axes: Sequence[int]) -> Tensor:
    if op.attribute("keepdims", 1):
        return result
    return result.arranged([axis for axis in range(result.rank) if axis not in axes])


@operator(*_PLAIN)
def lower_plain(b: Builder, op: Operation) -> Tensor:
    x, axes = op[0], _axes(b, op)
    if x.dtype != DType.BOOL:
        return finish_reduction(op, b.reduce(_PLAIN[op.type], x, axes), axes)
    bytes_ = b.reduce(_PLAIN[op.type], Tensor(x.shape, cast(x.expr, DType.UINT8)), axes)
    return finish_reduction(op, Tensor(bytes_.shape, cast(bytes_.expr, DType.BOOL)), axes)


@operator("ReduceMean")
def lower_mean(b: Builder, op: Operation) -> Tensor:
    axes = _axes(b, op)
    return finish_reduction(op, mean(b, op[0], axes), axes)


@operator("ReduceSumSquare", "ReduceL2")
def lower_squares(b: Builder, op: Operation) -> Tensor:
    axes = _axes(b, op)
    total = b.reduce("add", op[0].map("mul", op[0].expr), axes)
    if op.type == "ReduceL2":
        op.require_types(*FLOATS)
        total = total.map("sqrt")
    return finish_reduction(op, total, axes)


@operator("ReduceL1")
def lower_l1(b: Builder, op: Operation) -> Tensor:
    op.require_types(*FLOATS, DType.INT32, DType.INT64)
    axes = _axes(b, op)
    return finish_reduction(op, b.reduce("add", op[0].map("abs"), axes), axes)


@operator("ReduceLogSum")
def lower_log_sum(b: Builder, op: Operation) -> Tensor:
    op.require_types(*FLOATS)
    axes = _axes(b, op)
    return finish_reduction(op, b.reduce("add", op[0], axes).map("log"), axes)


@operator("ReduceLogSumExp", reads=Reads.MEMORY)
def lower_log_sum_exp(b: Builder, op: Operation) -> Tensor:
    op.require_types(*FLOATS)
    x, axes = op[0], _axes(b, op)
    peak = b.reduce("max", x, axes)
    shift = compute("where", compute("less", compute("abs", peak.expr), math.inf), peak.expr, 0)
    total = b.reduce("add", x.map("sub", shift).map("exp"), axes)
    return finish_reduction(op, total.map("log").map("add", shift), axes)
