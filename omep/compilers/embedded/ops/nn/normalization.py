"""Softmax, and the norms over trailing axes."""

from __future__ import annotations

from collections.abc import Sequence

from omep.compilers.embedded.builder import TIE, Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import compute
from omep.compilers.embedded.ir.expr import loads
from omep.compilers.embedded.ir.steps import MatMul, Softmax
from omep.compilers.embedded.ir.tensor import Tensor, empty
from omep.compilers.embedded.ops.math.elementwise import FLOATS
from omep.compilers.embedded.ops.math.reductions import mean
from omep.compilers.embedded.ops.registry import Operation, Reads, operator
from omep.graph import symbolic as sym


def softmax(b: Builder, x: Tensor, axes: Sequence[int], *, log: bool = False) -> Tensor:
    # Scores may become attention. Other rows that lie apart are best taken side by side.
    is_row = x.shape[-1] == 1 or x.innermost_axis() == x.rank - 1
    is_scores = any(isinstance(b.writers.get(load.buffer), MatMul) for load in loads(x.expr))
    if list(axes) == [x.rank - 1] and (is_row or is_scores) and not log:
        result = empty(x.dtype, x.shape)
        b.emit(Softmax(result, x))
        return result
    if log:
        b.expect_loss(x, TIE)
    x = b.in_memory(b.with_short_rows_turned(x, axes))
    lowered = x.map("sub", b.reduce("max_number", x, axes).expr)
    powers = lowered.map("exp_nonpositive")
    if not (log and x.innermost_axis() in axes):
        powers = b.for_passes(powers, axes)
    total = b.reduce("add", powers, axes)
    return lowered.map("sub", total.map("log").expr) if log else powers.map("div", total.expr)


@operator("Softmax", "LogSoftmax")
def lower_softmax(b: Builder, op: Operation) -> Tensor:
    op.require_types(*FLOATS)
    x = op[0]
    # Before opset 13 it spans all the axes from the given one on.
    axes = [op.axis(x.rank, -1)] if op.opset >= 13 else range(op.axis(x.rank, 1), x.rank)
    return softmax(b, x, axes, log=op.type == "LogSoftmax")


def inverse_root_mean_square(b: Builder, x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    root = mean(b, x.map("mul", x.expr), axes).map("add", epsilon).map("sqrt")
    return Tensor(root.shape, compute("div", 1, root.expr))


def scale_and_shift(b: Builder, x: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    given = [scale] if shift is None else [scale, shift]
    if any(operand.dtype != x.dtype for operand in given):
        raise UnsupportedError("the scale or the bias has another type than the input")
    operands = [b.broadcast_one_way(operand, x.shape).expr for operand in given]
    return x.map("mul" if shift is None else "fma", *operands)


def _normalized_rows(b: Builder, op: Operation) -> tuple[Tensor, range]:
    """The input and its trailing axes. One that lies across them is first transposed."""
    x = op[0]
    axes = range(op.axis(x.rank, -1), x.rank)
    if (turned := b.with_short_rows_turned(x, axes)) is not x:
        return turned, axes
    return b.for_passes(x, axes) if x.innermost_axis() in (None, *axes) else b.dense(x), axes


@operator("LayerNormalization", reads=Reads.MEMORY)
def lower_layer_norm(b: Builder, op: Operation) -> list[Tensor]:
    op.require_types(*FLOATS)
    x, axes = _normalized_rows(b, op)
    average = mean(b, x, axes)
    centred = x.map("sub", average.expr)
    inverse = inverse_root_mean_square(b, centred, axes, op.attribute("epsilon", 1e-5))
    result = scale_and_shift(b, centred.map("mul", inverse.expr), op[1], op.optional(2))
    # The statistics have the stash type, which is float32.
    return [result, average, inverse] if x.dtype == FLOATS[0] else [result]


@operator("RMSNormalization", "SimplifiedLayerNormalization", reads=Reads.MEMORY)
def lower_rms_norm(b: Builder, op: Operation) -> Tensor:
    op.require_types(*FLOATS)
    x, axes = _normalized_rows(b, op)
    inverse = inverse_root_mean_square(b, x, axes, op.attribute("epsilon", 1e-5))
    return scale_and_shift(b, x.map("mul", inverse.expr), op[1], None)


@operator("LpNormalization", reads=Reads.MEMORY)
def lower_lp_norm(b: Builder, op: Operation) -> Tensor:
    op.require_types(*FLOATS)
    x, axes, power = op[0], [op.axis(op[0].rank, -1)], op.attribute("p", 2)
    if power not in (1, 2):
        raise UnsupportedError("p is neither 1 nor 2")
    x = b.with_short_rows_turned(x, axes)
    if x.innermost_axis() in axes and sym.lowest(x.shape[axes[0]]) < 2 * b.target.lanes:
        # Each row waits for its root and its division.
        b.expect_loss(x, 2)
    x = b.for_passes(x, axes)
    total = b.reduce("add", x.map("abs") if power == 1 else x.map("mul", x.expr), axes)
    norm = (total if power == 1 else total.map("sqrt")).expr
    return Tensor(x.shape, compute("where", compute("equal", norm, 0), 0, x.map("div", norm).expr))
