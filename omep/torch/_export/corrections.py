"""Mends operators whose ONNX forms differ from torch's at the edges."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from omep.torch._export.support import named_arguments
from omep.torch._values import shape_of, value_of

aten = torch.ops.aten
#: Given a node, adds nodes before it and returns the one that replaces it, or else ``None``.
Rewrite = Callable[[fx.Node], fx.Node | None]

_BEYOND_ANY_AXIS = 2**31 - 1


def add_call(graph: fx.Graph, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A new node with its traced value. The fake mode must be on."""
    node = graph.call_function(target, args, kwargs)
    node.meta["val"] = target(*fx.node.map_arg(args, value_of), **kwargs)
    return node


def size_of(node: fx.Node, axis: int) -> int | fx.Node:
    size = shape_of(node)[axis]
    if isinstance(size, int):
        return size
    return add_call(node.graph, aten.sym_size.int, node, axis % value_of(node).dim())


def _scalar(number: Any, like: fx.Node) -> fx.Node:
    return add_call(like.graph, aten.scalar_tensor.default, number, dtype=value_of(like).dtype)


def _reject_negative_indices(node: fx.Node) -> None:
    """ONNX counts a negative index from the end; these operators raise. So put it out of range."""
    names = list(named_arguments(node))
    position = names.index("indices" if "indices" in names else "index")
    indices = node.args[position]
    negative = add_call(node.graph, aten.lt.Scalar, indices, 0)
    beyond = _scalar(_BEYOND_ANY_AXIS, indices)
    node.update_arg(position, add_call(node.graph, aten.where.self, negative, beyond, indices))


def _find_nan(tensor: fx.Node, axes: list[int], keepdim: bool) -> tuple[fx.Node, fx.Node]:
    """One where an element is NaN, else zero; and whether there is any along the axes."""
    graph = tensor.graph
    is_nan = add_call(graph, aten.isnan.default, tensor)
    marks = add_call(graph, aten._to_copy.default, is_nan, dtype=torch.float32)
    count = add_call(graph, aten.sum.dim_IntList, marks, axes, keepdim)
    return marks, add_call(graph, aten.gt.Tensor, count, _scalar(0.0, count))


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
    return add_call(node.graph, aten.where.self, found, _scalar(math.nan, tensor), extreme)


def _point_at_nan(node: fx.Node) -> None:
    """To torch, the first NaN is both the largest element and the smallest."""
    tensor, axis, _ = named_arguments(node).values()
    if value_of(tensor).is_floating_point() and value_of(tensor).dim():
        axes = list(range(value_of(tensor).dim())) if axis is None else [axis]
        marks, found = _find_nan(tensor, axes, keepdim=True)
        if node.target is aten.argmin.default:
            marks = add_call(node.graph, aten.neg.default, marks)
        node.update_arg(0, add_call(node.graph, aten.where.self, found, marks, tensor))


def _divide_integers(node: fx.Node) -> fx.Node | None:
    """The exporter goes through float32, which is wrong past 2**24."""
    dividend, divisor, rounding = named_arguments(node).values()
    if rounding is None:
        return None
    if not isinstance(divisor, fx.Node) or not isinstance(value_of(divisor), torch.Tensor):
        divisor = _scalar(divisor, node)
    if rounding == "floor":
        rest = add_call(node.graph, aten.remainder.Tensor, dividend, divisor)
        dividend = add_call(node.graph, aten.sub.Tensor, dividend, rest)
    return add_call(node.graph, torch.ops.prims.div.default, dividend, divisor)


def _broadcast_copy(node: fx.Node) -> fx.Node:
    """The exporter's form converts the source, but leaves its shape."""
    target, source = node.args[:2]
    if not isinstance(source, fx.Node):
        source = _scalar(source, target)
    converted = add_call(node.graph, aten._to_copy.default, source, dtype=value_of(target).dtype)
    sizes = [size_of(target, axis) for axis in range(value_of(target).dim())]
    return add_call(node.graph, aten.expand.default, converted, sizes)


def _multiply_by_symbol(node: fx.Node) -> fx.Node | None:
    """The exporter's form takes only a number that is known at the export."""
    tensor, factor = node.args
    if not isinstance(factor, fx.Node):
        return None
    return add_call(node.graph, aten.mul.Tensor, tensor, _scalar(factor, node))


_INDEXING = (
    aten.embedding.default,
    aten.gather.default,
    aten.index_select.default,
    aten.scatter.src,
    aten.scatter.value,
    aten.scatter_add.default,
    aten.scatter_reduce.two,
)
CORRECTIONS: dict[Any, Rewrite] = {
    aten.mul.Scalar: _multiply_by_symbol,
    aten.copy.default: _broadcast_copy,
    **dict.fromkeys(_INDEXING, _reject_negative_indices),
    **dict.fromkeys((aten.amax.default, aten.amin.default), _keep_nan),
    **dict.fromkeys((aten.argmax.default, aten.argmin.default), _point_at_nan),
    **dict.fromkeys((aten.div.Tensor_mode, aten.div.Scalar_mode), _divide_integers),
}
