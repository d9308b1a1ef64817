"""Rewrites a segment's graph into the one that torch's exporter is to translate."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.onnx._internal.fx.passes import type_promotion

from omep.torch._aten.names import ATTENTION
from omep.torch._export.arithmetic import AFTER_PROMOTION, BEFORE_PROMOTION
from omep.torch._export.attention import drop_repeated_heads, expand_attention
from omep.torch._export.corrections import CORRECTIONS
from omep.torch._export.editing import (
    Rewrite,
    add_call,
    apply_rewrites,
    remove_unused,
    size_of,
    traced_value,
)
from omep.torch._export.half_floats import widen_half_floats
from omep.torch._export.partition import Segment
from omep.torch._settings import ExportSettings
from omep.torch._values import inverse, is_scalar, shape_of, value_of

aten = torch.ops.aten

_PROMOTIONS = type_promotion.TypePromotionTable()
_NO_MODULE = fx.GraphModule({}, fx.Graph())

#: The operators that need no ONNX form of their own.
REWRITTEN = {*BEFORE_PROMOTION, *AFTER_PROMOTION, *CORRECTIONS}


@contextlib.contextmanager
def tracing_like(segment: Segment) -> Iterator[None]:
    """Lets new nodes be traced as the segment's were. An export must add no guard."""
    fake_mode = detect_fake_mode([value_of(node) for node in segment.outputs])
    with fake_mode, fake_mode.shape_env.suppress_guards(), enable_python_dispatcher():
        yield


def prepare_segment(segment: Segment) -> fx.Graph:
    """A copy of the segment's graph, after the rewrites that span several nodes."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(segment.graph, {}))
    _adapt_borders(graph, segment)
    apply_rewrites(graph, _COPIES)
    remove_unused(graph)
    apply_rewrites(graph, _MATMULS)
    apply_rewrites(graph, _VIEWS)
    apply_rewrites(graph, {ATTENTION: drop_repeated_heads})
    remove_unused(graph)
    widen_half_floats(graph)
    remove_unused(graph)
    return graph


def prepare_operator(graph: fx.Graph, settings: ExportSettings) -> None:
    """Rewrite a graph of one operator so that its ONNX form does what torch does."""
    apply_rewrites(graph, BEFORE_PROMOTION)
    _promote_types(graph)
    apply_rewrites(graph, AFTER_PROMOTION | CORRECTIONS)
    if not settings.fused_attention:
        apply_rewrites(graph, {ATTENTION: expand_attention})
    remove_unused(graph)


def _adapt_borders(graph: fx.Graph, segment: Segment) -> None:
    """Take and return tensors as they lie in memory, and sizes as the axes of empty tensors."""
    placeholders = graph.find_nodes(op="placeholder")
    start = next(node for node in graph.nodes if node.op != "placeholder")
    for node, port in zip(placeholders, segment.ports(), strict=True):
        value, users = value_of(node), list(node.users)
        with graph.inserting_before(start):
            if port.kind == "size":
                node.meta["val"] = torch.empty(value, 0, dtype=torch.float32, device="cpu")
                adapted = add_call(graph, aten.sym_size.int, node, 0)
            elif port.order:
                node.meta["val"] = value.permute(port.order)
                adapted = add_call(graph, aten.permute.default, node, list(inverse(port.order)))
            else:
                continue
        for user in users:
            user.replace_input_with(node, adapted)
    output = graph.output_node()
    with graph.inserting_before(output):
        output.args = (
            tuple(
                add_call(graph, aten.permute.default, node, list(order)) if order else node
                for node, order in zip(output.args[0], segment.output_orders(), strict=True)
            ),
        )


def _promote_types(graph: fx.Graph) -> None:
    """The exporter's own pass, fed the recorded values so that it need not run every node."""
    promoter = type_promotion._TypePromotionInterpreter(_NO_MODULE, _PROMOTIONS)
    promoter.env = {node: value_of(node) for node in graph.nodes}
    for node in list(graph.nodes):
        if not is_scalar(node) and (
            rule := type_promotion.get_type_promotion_rule(node, _PROMOTIONS)
        ):
            promoter._maybe_promote_node(node, rule)


# Copies: ONNX has no strides, so a copy changes nothing.


def _operand(node: fx.Node) -> fx.Node:
    return node.args[0]


def _operand_if_same_shape(node: fx.Node) -> fx.Node | None:
    return node.args[0] if shape_of(node.args[0]) == shape_of(node) else None


_COPIES: dict[Any, Rewrite] = {
    aten.clone.default: _operand,
    aten.alias.default: _operand,
    aten.lift_fresh_copy.default: _operand,
    aten.expand.default: _operand_if_same_shape,
    aten.slice.Tensor: _operand_if_same_shape,
}


# Matmuls: torch flattens the batch axes around each one, which would hide attention, and a
# matmul's epilogue, behind Reshapes.


def _unflattened(node: fx.Node, kept: int) -> fx.Node | None:
    """The tensor whose leading axes this node flattens, leaving the last ``kept`` alone."""
    if node.target is not aten.view.default:
        return None
    source = node.args[0]
    fits = value_of(source).dim() > kept and shape_of(source)[-kept:] == shape_of(node)[-kept:]
    return source if fits else None


def _flattened(node: fx.Node, kept: int) -> fx.Node:
    return node.graph.call_function(
        aten.view.default, (node, [-1, *(size_of(node, axis) for axis in range(-kept, 0))])
    )


def _unflatten_mm(node: fx.Node) -> fx.Node | None:
    *bias, left, right = node.args
    rows = _unflattened(left, 1)
    if rows is None or node.kwargs or (bias and value_of(bias[0]).dim() != 1):
        return None
    result = _matmul(rows, right)
    if bias:
        result = add_call(node.graph, aten.add.Tensor, result, bias[0])
    return _like(node, _flattened(result, 1))


def _unflatten_bmm(node: fx.Node) -> fx.Node | None:
    left, right = (_unflattened(operand, 2) for operand in node.args)
    if left is None or right is None or shape_of(left)[:-2] != shape_of(right)[:-2]:
        return None
    return _like(node, _flattened(_matmul(left, right), 2))


def _matmul(left: fx.Node, right: fx.Node) -> fx.Node:
    node = left.graph.call_function(aten.matmul.default, (left, right))
    rows = value_of(left)
    shape = [*rows.shape[:-1], value_of(right).shape[-1]]
    node.meta["val"] = traced_value(left.graph, aten.new_empty.default, rows, shape)
    return node


def _like(original: fx.Node, replacement: fx.Node) -> fx.Node:
    replacement.meta["val"] = value_of(original)
    return replacement


_MATMULS: dict[Any, Rewrite] = {
    aten.mm.default: _unflatten_mm,
    aten.addmm.default: _unflatten_mm,
    aten.bmm.default: _unflatten_bmm,
}


# Views: two in a row are one, or none.


def _merge_views(node: fx.Node) -> fx.Node | None:
    if node.args[0].target is aten.view.default:
        node.update_arg(0, node.args[0].args[0])
    return _operand_if_same_shape(node)


def _merge_permutations(node: fx.Node) -> fx.Node | None:
    source, order = node.args[0], _positive(node.args[1])
    if source.target is aten.permute.default:
        first = _positive(source.args[1])
        source, order = source.args[0], [first[axis] for axis in order]
    node.args = (source, order)
    return source if order == sorted(order) else None


def _positive(order: Sequence[int]) -> list[int]:
    return [axis % len(order) for axis in order]


_VIEWS: dict[Any, Rewrite] = {
    aten.view.default: _merge_views,
    aten.permute.default: _merge_permutations,
}
