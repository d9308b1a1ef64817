"""Mends operators whose ONNX forms differ from torch's at the edges."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from omep.torch._export.editing import (
    Rewrite,
    add_call,
    cast,
    scalar_like,
    size_of,
    where,
    with_number,
)
from omep.torch._export.support import MAX_POOLS, named_arguments
from omep.torch._values import value_of

aten = torch.ops.aten

_BEYOND_ANY_AXIS = 2**31 - 1


def _reject_negative_indices(node: fx.Node) -> None:
    """ONNX counts a negative index from the end; these operators raise. So put it out of range."""
    names = list(named_arguments(node))
    position = names.index("indices" if "indices" in names else "index")
    indices = node.args[position]
    negative = with_number(aten.lt.Tensor, indices, 0)
    node.update_arg(position, where(negative, _BEYOND_ANY_AXIS, indices))


def _find_nan(tensor: fx.Node, axes: list[int], keepdim: bool) -> tuple[fx.Node, fx.Node]:
    """One where an element is NaN, else zero; and whether there is any along the axes."""
    marks = cast(add_call(tensor.graph, aten.isnan.default, tensor), torch.float32)
    count = add_call(tensor.graph, aten.sum.dim_IntList, marks, axes, keepdim)
    return marks, with_number(aten.gt.Tensor, count, 0.0)


def _keep_nan(node: fx.Node) -> fx.Node | None:
    """ONNX Runtime's ReduceMax and ReduceMin may pass over a NaN."""
    tensor, axes, keepdim = named_arguments(node).values()
    axes = list(axes or range(value_of(tensor).dim()))
    if not axes:
        return tensor
    extreme = add_call(node.graph, node.target, tensor, axes, keepdim)
    if not value_of(tensor).is_floating_point():
        return extreme
    _, found = _find_nan(tensor, axes, keepdim)
    return where(found, math.nan, extreme)


def _point_at_nan(node: fx.Node) -> None:
    """To torch, the first NaN is both the largest element and the smallest."""
    tensor, axis, _ = named_arguments(node).values()
    if value_of(tensor).is_floating_point() and value_of(tensor).dim():
        axes = list(range(value_of(tensor).dim())) if axis is None else [axis]
        marks, found = _find_nan(tensor, axes, keepdim=True)
        if node.target is aten.argmin.default:
            marks = add_call(node.graph, aten.neg.default, marks)
        node.update_arg(0, where(found, marks, tensor))


def _pool_extremes(node: fx.Node) -> None:
    """MaxPool passes over NaN, and lifts minus infinity to the lowest finite number.

    A second pool, of marks, tells which windows hold a NaN (2) or only minus infinities (0).
    """
    tensor, *window = named_arguments(node).values()
    graph, plain = node.graph, MAX_POOLS[node.target]
    largest = add_call(graph, plain, tensor, *window)
    if value_of(tensor).is_floating_point():
        marks = cast(with_number(aten.gt.Tensor, tensor, -math.inf), torch.float32)
        marks = where(add_call(graph, aten.isnan.default, tensor), 2.0, marks)
        found = add_call(graph, plain, marks, *window)
        largest = where(with_number(aten.lt.Tensor, found, 1.0), -math.inf, largest)
        largest = where(with_number(aten.gt.Tensor, found, 1.0), math.nan, largest)
    # A node whose indices are read is not exported.
    for user in list(node.users):
        user.replace_all_uses_with(largest)


def _clamp_without_clip(node: fx.Node) -> fx.Node | None:
    """Clip takes a missing bound for the largest finite number, and passes over a bound of NaN."""
    arguments = named_arguments(node)
    result = cast(arguments["self"], value_of(node).dtype)
    for name, target in (("min", aten.maximum.default), ("max", aten.minimum.default)):
        bound = arguments.get(name)
        if isinstance(bound, fx.Node) and isinstance(value_of(bound), torch.Tensor):
            result = add_call(node.graph, target, result, cast(bound, value_of(node).dtype))
        elif bound is not None:
            result = with_number(target, result, bound)
    return result


def _root(node: fx.Node) -> fx.Node | None:
    """torch takes these powers as square roots, which are NaN for minus infinity."""
    root = {0.5: aten.sqrt.default, -0.5: aten.rsqrt.default}.get(node.args[1])
    return root and add_call(node.graph, root, cast(node.args[0], value_of(node).dtype))


def _broadcast_copy(node: fx.Node) -> fx.Node:
    """The exporter's form converts the source, but leaves its shape."""
    target, source = node.args[:2]
    if not isinstance(source, fx.Node):
        source = scalar_like(source, target)
    sizes = [size_of(target, axis) for axis in range(value_of(target).dim())]
    return add_call(node.graph, aten.expand.default, cast(source, value_of(target).dtype), sizes)


def _multiply_by_symbol(node: fx.Node) -> fx.Node | None:
    """The exporter's form takes only a number that is known at the export."""
    tensor, factor = node.args
    if not isinstance(factor, fx.Node):
        return None
    return add_call(node.graph, aten.mul.Tensor, tensor, scalar_like(factor, node))


_INDEXING = (
    aten.embedding.default,
    aten.gather.default,
    aten.index_select.default,
    aten.scatter.src,
    aten.scatter.value,
    aten.scatter_add.default,
    aten.scatter_reduce.two,
)
_CLAMPS = [
    overload
    for packet in (aten.clamp, aten.clamp_min, aten.clamp_max)
    for overload in (packet.default, packet.Tensor)
]
CORRECTIONS: dict[Any, Rewrite] = {
    aten.mul.Scalar: _multiply_by_symbol,
    aten.pow.Tensor_Scalar: _root,
    aten.copy.default: _broadcast_copy,
    **dict.fromkeys(_CLAMPS, _clamp_without_clip),
    **dict.fromkeys(MAX_POOLS, _pool_extremes),
    **dict.fromkeys(_INDEXING, _reject_negative_indices),
    **dict.fromkeys((aten.amax.default, aten.amin.default), _keep_nan),
    **dict.fromkeys((aten.argmax.default, aten.argmin.default), _point_at_nan),
}
