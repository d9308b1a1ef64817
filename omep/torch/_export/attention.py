"""Exports scaled-dot-product attention as MatMul, mask, Softmax and MatMul.

Inference graphs keep the operator whole while torch traces them, and it is spelled out here once
for all the layers that share its shapes.
"""

from __future__ import annotations

import math
import operator

import torch
from torch import fx

from omep.torch._export.editing import add_call, cast, size_of, where, with_number
from omep.torch._export.support import named_arguments
from omep.torch._values import shape_of

aten = torch.ops.aten


def expand_attention(node: fx.Node) -> None:
    """Replace the first result. A node whose ``logsumexp`` is read is not exported."""
    graph, arguments = node.graph, named_arguments(node)
    query, mask = arguments["query"], arguments["attn_mask"]
    key, value = arguments["key"], arguments["value"]
    sizes = [size_of(query, axis) for axis in range(4)]
    stacked = _can_stack_heads(query, key, mask) and not arguments["is_causal"]
    if stacked:
        rows = [sizes[0], shape_of(key)[1], shape_of(query)[1] // shape_of(key)[1], sizes[3]]
        query = add_call(graph, aten.reshape.default, query, rows)
    key, value = _share_heads(key, query), _share_heads(value, query)
    scale = shape_of(query)[-1] ** -0.5 if arguments["scale"] is None else arguments["scale"]
    keys = add_call(graph, aten.permute.default, key, [0, 1, 3, 2])
    scores = with_number(aten.mul.Tensor, add_call(graph, aten.matmul.default, query, keys), scale)
    blind = None
    if mask is not None:
        if arguments["is_causal"]:
            mask = where(_causal_mask(query, key), mask, -math.inf)
        # torch returns zeros for a row that sees no key. The mask alone tells which rows those
        # are, so that nothing stands between Softmax and MatMul.
        visible = cast(with_number(aten.ne.Tensor, mask, -math.inf), torch.float32)
        blind = with_number(
            aten.eq.Tensor, add_call(graph, aten.sum.dim_IntList, visible, [-1], True), 0.0
        )
        scores = add_call(graph, aten.add.Tensor, scores, where(blind, 0.0, mask))
    elif arguments["is_causal"]:
        scores = where(_causal_mask(query, key), scores, -math.inf)
    weights = add_call(graph, aten._softmax.default, scores, -1, False)
    result = add_call(graph, aten.matmul.default, weights, value)
    if blind is not None:
        result = where(blind, 0.0, result)
    if stacked:
        result = add_call(graph, aten.reshape.default, result, sizes)
    for user in list(node.users):
        if user.target is operator.getitem:
            user.replace_all_uses_with(result)


def drop_repeated_heads(node: fx.Node) -> None:
    """Pass grouped keys and values as they are, where the model has repeated their heads."""
    key, value = map(_before_repeat, node.args[1:3])
    if key and value and shape_of(key) == shape_of(value):
        node.args = (node.args[0], key, value, *node.args[3:])


def _before_repeat(node: fx.Node) -> fx.Node | None:
    """The ``x`` of ``x.unsqueeze(2).expand(...).flatten(1, 2)``."""
    shapes = []
    for target in (aten.view.default, aten.expand.default, aten.unsqueeze.default):
        if node.target is not target:
            return None
        shapes.append(shape_of(node))
        node = node.args[0]
    if len(shapes[1]) != 5:
        return None
    batch, heads, repeats, *rest = shapes[1]
    wanted = [[batch, heads * repeats, *rest], [batch, heads, 1, *rest], [batch, heads, *rest]]
    fits = type(heads * repeats) is int and [shapes[0], shapes[2], shape_of(node)] == wanted
    return node if fits else None


def _can_stack_heads(query: fx.Node, key: fx.Node, mask: fx.Node | None) -> bool:
    """Whether the heads that share a key can be the rows of one matmul, which reads it once."""
    _, heads, length, _ = shape_of(query)
    same_mask = mask is None or shape_of(mask)[-3:-2] in ([], [1])
    return bool(length == 1 and heads != shape_of(key)[1] and same_mask)


def _causal_mask(query: fx.Node, key: fx.Node) -> fx.Node:
    graph = query.graph
    rows, columns = (
        add_call(graph, aten.arange.start_step, 0, size_of(tensor, 2), 1, dtype=torch.int64)
        for tensor in (query, key)
    )
    rows = add_call(graph, aten.unsqueeze.default, rows, 1)
    return add_call(graph, aten.le.Tensor, columns, rows)


def _share_heads(tensor: fx.Node, query: fx.Node) -> fx.Node:
    """Repeat each head of grouped-query attention for the queries that share it."""
    heads, wanted = shape_of(tensor)[1], shape_of(query)[1]
    if heads == wanted:
        return tensor
    batch, _, length, channels = (size_of(tensor, axis) for axis in range(4))
    graph = tensor.graph
    grouped = add_call(graph, aten.unsqueeze.default, tensor, 2)
    sizes = [batch, heads, wanted // heads, length, channels]
    repeated = add_call(graph, aten.expand.default, grouped, sizes)
    return add_call(graph, aten.reshape.default, repeated, [batch, wanted, length, channels])
