"""Exports sums, scans and integer arithmetic so that they are as exact as torch's."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from omep.torch._export.editing import Rewrite, add_call, cast, scalar_like, with_number
from omep.torch._export.support import SHIFTS, named_arguments
from omep.torch._values import expression, shape_of, value_of

aten = torch.ops.aten

#: torch adds in a cascade, and ONNX Runtime in a row, which drifts. These many float32 terms stay
#: within 2e-5 of their sum; contiguous ones are spread over a vector's lanes.
_MOST_TERMS, _MOST_CONTIGUOUS_TERMS = 1024, 8192


def _total(node: fx.Node) -> fx.Node:
    """A sum or a mean: in float64 if it may be long, and with wrap-around if of integers."""
    arguments, dtype = named_arguments(node), value_of(node).dtype
    tensor, keepdim = arguments["self"], bool(arguments.get("keepdim"))
    rank = value_of(tensor).dim()
    axes = sorted(axis % rank for axis in arguments.get("dim") or range(rank))
    if not axes:
        return cast(tensor, dtype)
    if not dtype.is_floating_point:
        narrow = tensor if dtype != torch.bool else cast(tensor, dtype)
        return cast(_integer_sum(narrow, axes, keepdim), dtype)
    terms = cast(tensor, dtype)
    if _may_be_long(tensor, axes):
        terms = cast(terms, torch.float64)
    target = aten.mean.dim if node.target.overloadpacket is aten.mean else aten.sum.dim_IntList
    return cast(add_call(node.graph, target, terms, axes, keepdim), dtype)


def _may_be_long(tensor: fx.Node, axes: list[int]) -> bool:
    count = math.prod(shape_of(tensor)[axis] for axis in axes)
    contiguous = len(axes) == 1 and expression(value_of(tensor).stride(axes[0])) == 1
    most = _MOST_CONTIGUOUS_TERMS if contiguous else _MOST_TERMS
    return not isinstance(count, int) or count > most


def _integer_sum(tensor: fx.Node, axes: list[int], keepdim: bool) -> fx.Node:
    """ReduceSum adds integers as doubles, which is exact only for small ones. CumSum is exact."""
    graph, total = tensor.graph, cast(tensor, torch.int64)
    if value_of(tensor).dtype.itemsize <= 2:
        return add_call(graph, aten.sum.dim_IntList, total, axes, keepdim)
    for axis in reversed(axes):
        running = add_call(graph, aten.cumsum.default, total, axis)
        total = add_call(graph, aten.select.int, running, axis, -1)
        if keepdim:
            total = add_call(graph, aten.unsqueeze.default, total, axis)
    return total


def _running_sum(node: fx.Node) -> fx.Node:
    """torch keeps the running total in the widest type of its kind."""
    tensor, axis, _ = named_arguments(node).values()
    dtype = value_of(node).dtype
    terms = cast(cast(tensor, dtype), torch.float64 if dtype.is_floating_point else torch.int64)
    return cast(add_call(node.graph, node.target, terms, axis), dtype)


def _floor_divide(dividend: fx.Node, divisor: fx.Node) -> fx.Node:
    """For a positive divisor. No step overflows, even at the type's lowest value."""
    graph = dividend.graph
    quotient = add_call(graph, torch.ops.prims.div.default, dividend, divisor)
    product = add_call(graph, aten.mul.Tensor, quotient, divisor)
    rounded_up = cast(add_call(graph, aten.gt.Tensor, product, dividend), value_of(dividend).dtype)
    return add_call(graph, aten.sub.Tensor, quotient, rounded_up)


def _divide_integers(node: fx.Node) -> fx.Node | None:
    """The exporter goes through float32, which is wrong past 2**24."""
    dividend, divisor, rounding = named_arguments(node).values()
    if rounding is None:
        return None
    if not isinstance(divisor, fx.Node) or not isinstance(value_of(divisor), torch.Tensor):
        divisor = scalar_like(divisor, node)
    if rounding == "floor":
        return _floor_divide(dividend, divisor)
    return add_call(node.graph, torch.ops.prims.div.default, dividend, divisor)


def _truncated_remainder(node: fx.Node) -> fx.Node:
    """ONNX Runtime's Mod takes C's remainder of integers in floating point."""
    dividend, divisor = node.args
    if not isinstance(divisor, fx.Node) or not isinstance(value_of(divisor), torch.Tensor):
        divisor = scalar_like(divisor, node)
    quotient = add_call(node.graph, torch.ops.prims.div.default, dividend, divisor)
    product = add_call(node.graph, aten.mul.Tensor, quotient, divisor)
    return add_call(node.graph, aten.sub.Tensor, dividend, product)


def _shift(node: fx.Node) -> fx.Node:
    """A shift by a constant, as arithmetic: BitShift has no signed types, and few unsigned ones."""
    tensor, places = node.args
    dtype = value_of(node).dtype
    wide = cast(tensor, torch.int64 if dtype.itemsize > 2 else torch.int32)
    if SHIFTS[node.target.overloadpacket] == "left":
        return cast(with_number(aten.mul.Tensor, wide, 1 << places), dtype)
    return cast(_floor_divide(wide, scalar_like(1 << places, wide)), dtype)


_TOTALS = (aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim)
#: These do their own type promotion.
BEFORE_PROMOTION: dict[Any, Rewrite] = {
    aten.cumsum.default: _running_sum,
    **dict.fromkeys(_TOTALS, _total),
    **{
        getattr(packet, name): _shift
        for packet in SHIFTS
        for name in ("Scalar", "Tensor_Scalar")
        if name in packet.overloads()
    },
}
AFTER_PROMOTION: dict[Any, Rewrite] = {
    **dict.fromkeys((aten.div.Tensor_mode, aten.div.Scalar_mode), _divide_integers),
    **dict.fromkeys((aten.fmod.Tensor, aten.fmod.Scalar), _truncated_remainder),
}
