"""Adds nodes to an FX graph, each with its traced value. The fake mode must be on."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import fx

from omep.torch._values import SCALAR_TYPES, expression, shape_of, value_of

aten = torch.ops.aten
#: Given a node, adds nodes before it and returns the one that replaces it, or else ``None``.
Rewrite = Callable[[fx.Node], fx.Node | None]

#: Tracing one operator on symbolic sizes takes a millisecond, and a model's layers repeat.
_traced: weakref.WeakKeyDictionary[fx.Graph, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def apply_rewrites(graph: fx.Graph, rewrites: Mapping[Any, Rewrite]) -> None:
    """Rewrite each node whose operator has an entry. New nodes are not visited."""
    for node in list(graph.nodes):
        if rewrite := rewrites.get(node.target):
            with graph.inserting_before(node):
                replacement = rewrite(node)
            if replacement is not None:
                node.replace_all_uses_with(replacement)
                graph.erase_node(node)


def remove_unused(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users:
            graph.erase_node(node)


def add_call(graph: fx.Graph, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    node = graph.call_function(target, args, kwargs)
    node.meta["val"] = traced_value(
        graph, target, *fx.node.map_arg(args, value_of), **fx.node.map_arg(kwargs, value_of)
    )
    return node


def traced_value(graph: fx.Graph, target: Any, *args: Any, **kwargs: Any) -> Any:
    """An operator's result on traced values."""
    known, key = _traced.setdefault(graph, {}), (target, signature((args, kwargs)))
    if key not in known:
        known[key] = target(*args, **kwargs)
    return known[key]


def signature(value: Any) -> Hashable:
    """What tells one traced value, or nest of arguments, from another."""
    if isinstance(value, torch.Tensor):
        return value.dtype, tuple(shape_of(value)), tuple(map(expression, value.stride()))
    if isinstance(value, list | tuple):
        return tuple(map(signature, value))
    if isinstance(value, dict):
        return tuple(value), signature(list(value.values()))
    if isinstance(value, SCALAR_TYPES) and not isinstance(value, int | float):
        return type(value).__name__, expression(value)
    # As text, 1 is not 1.0 and 0.0 is not -0.0.
    return repr(value)


def size_of(node: fx.Node, axis: int) -> int | fx.Node:
    size = shape_of(node)[axis]
    if isinstance(size, int):
        return size
    return add_call(node.graph, aten.sym_size.int, node, axis % value_of(node).dim())


def scalar_like(number: Any, like: fx.Node) -> fx.Node:
    """A tensor of rank 0 with the type of another."""
    return add_call(like.graph, aten.scalar_tensor.default, number, dtype=value_of(like).dtype)


def cast(node: fx.Node, dtype: torch.dtype) -> fx.Node:
    if value_of(node).dtype == dtype:
        return node
    return add_call(node.graph, aten._to_copy.default, node, dtype=dtype)


def where(condition: fx.Node, chosen: Any, other: Any) -> fx.Node:
    """One of the two choices may be a Python number."""
    if not isinstance(chosen, fx.Node):
        chosen = scalar_like(chosen, other)
    if not isinstance(other, fx.Node):
        other = scalar_like(other, chosen)
    return add_call(condition.graph, aten.where.self, condition, chosen, other)


def with_number(target: Any, tensor: fx.Node, number: Any) -> fx.Node:
    """A binary operator on a tensor and a number of the tensor's type."""
    return add_call(tensor.graph, target, tensor, scalar_like(number, tensor))
