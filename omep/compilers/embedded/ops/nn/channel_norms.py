"""Norms with a scale and a bias for each channel."""

from __future__ import annotations

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import compute
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.ops.conv import sliding
from omep.compilers.embedded.ops.math.reductions import mean
from omep.compilers.embedded.ops.registry import Operation, Reads, operator
from omep.graph import symbolic as sym
from omep.graph.model import DType


def _per_channel(b: Builder, op: Operation, position: int) -> Tensor:
    """With the input's rank, and size 1 on its other axes."""
    op.require_types(DType.FLOAT32)
    op.require_types(DType.FLOAT32, position=position)
    x, values = op[0], op[position]
    if x.rank < 2 or values.rank != 1:
        raise UnsupportedError("the input has no channels, or a parameter is no vector")
    b.require_equal(
        values.shape[0], x.shape[1], "a parameter's size and the channels", argument=True
    )
    return sliding.along(values, 1, (1, x.shape[1], *[1] * (x.rank - 2)))


def _factor(b: Builder, op: Operation, variance: Tensor, scale: Tensor) -> Tensor:
    deviation = variance.map("add", op.attribute("epsilon", 1e-5)).map("sqrt")
    return b.in_memory(Tensor(deviation.shape, compute("div", scale.expr, deviation.expr)))


@operator("BatchNormalization")
def lower_batch_norm(b: Builder, op: Operation) -> Tensor:
    if op.attribute("training_mode", 0) or not op.attribute("spatial", 1) or op.wants(1):
        raise UnsupportedError("only inference with one statistic for each channel is supported")
    scale, bias, average, variance = (_per_channel(b, op, position) for position in range(1, 5))
    factor = _factor(b, op, variance, scale)
    shift = b.in_memory(bias.map("sub", average.map("mul", factor.expr).expr))
    return op[0].map("fma", factor.expr, shift.expr)


def _mean_of_groups(b: Builder, x: Tensor, groups: int | None) -> Tensor:
    """For each image and channel, over its pixels and the channels of its group."""
    averages = b.in_memory(mean(b, x, range(2, x.rank)))
    if groups is None:
        return averages
    grouped = b.reshape(averages, (x.shape[0], groups, sym.floordiv(x.shape[1], groups)))
    return b.reshape(b.dense(mean(b, grouped, [2]).broadcast_to(grouped.shape)), averages.shape)


@operator("InstanceNormalization", "GroupNormalization", reads=Reads.MEMORY)
def lower_group_norm(b: Builder, op: Operation) -> Tensor:
    groups = op.attribute("num_groups") if op.type == "GroupNormalization" else None
    if op[0].rank < 3:
        raise UnsupportedError("the input has no spatial axis")
    if groups is not None:
        if op.opset < 21 or groups < 1:
            raise UnsupportedError("it is supported from opset 21 on, with at least one group")
        channels = op[0].shape[1]
        whole = sym.equal(sym.floordiv(channels, groups) * groups, channels)
        b.require(whole, "{} channels do not divide into the groups", channels)
    scale, bias, x = _per_channel(b, op, 1), _per_channel(b, op, 2), b.in_memory(op[0])
    centred = x.map("sub", _mean_of_groups(b, x, groups).expr)
    variance = _mean_of_groups(b, centred.map("mul", centred.expr), groups)
    return centred.map("fma", _factor(b, op, variance, scale).expr, bias.expr)
