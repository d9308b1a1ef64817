"""MultiHeadAttention, and Attention and QAttention, which project their input first."""

from __future__ import annotations

from dataclasses import replace

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import cast, compute, constant, from_size
from omep.compilers.embedded.ir.attention import MASKED
from omep.compilers.embedded.ir.tensor import Shape, Tensor, position, replaced
from omep.compilers.embedded.ops.contrib.fused import with_bias
from omep.compilers.embedded.ops.linalg.matmul import matmul
from omep.compilers.embedded.ops.linalg.quantized import quantized_matmul
from omep.compilers.embedded.ops.nn.attention import (
    after_past,
    attention_of,
    emit_attention,
    join_heads,
    require_sizes,
    split_heads,
    with_score_mod,
)
from omep.compilers.embedded.ops.quantization.linear import quantized, require_bytes
from omep.compilers.embedded.ops.registry import MICROSOFT, Operation, Reads, operator
from omep.graph import symbolic as sym
from omep.graph.model import HALVES, DType
from omep.graph.symbolic import Size

#: Adding less than this leaves nothing of a score, so its key need not be read.
_DROWNS_SCORES = -1e30


def _masked_by_ends(b: Builder, ends: Tensor, shape: Shape, is_projecting: bool) -> Tensor:
    """Each sequence's end. After those may come their starts, or offsets that only GPUs read."""
    batch, count = shape[0], ends.shape[0]
    has_starts = sym.equal(count, 2 * batch) if is_projecting else 0
    fits = sym.either(sym.equal(count, batch), has_starts, sym.equal(count, 3 * batch + 2))
    b.require(fits, "a mask of {} lengths does not fit a batch of {}", count, batch, argument=True)
    ends = b.in_memory(ends)
    end, start = (ends.sliced(0, first, batch) for first in (0, batch * has_starts))
    if is_projecting:
        b.require_all(end.map("less", 0).map("not"), "a length is negative", argument=True)
    end, start = (x.permuted([0, None, None, None]) for x in (end, start))
    key = cast(position(shape, 3).expr, DType.INT32)
    is_before = compute("less", key, start.map("mul", from_size(has_starts, DType.INT32)).expr)
    return Tensor(shape, compute("or", is_before, compute("less_equal", end.expr, key)))


def _masked_keys(b: Builder, mask: Tensor, sizes: Shape, is_projecting: bool) -> Tensor:
    """Flags over [batch, 1, queries or 1, keys]."""
    batch, _, keys = sizes
    if mask.rank == 1:
        return _masked_by_ends(b, mask, (batch, 1, 1, keys), is_projecting)
    if mask.rank == 3:
        mask = require_sizes(b, mask, sizes, "the mask")
        return mask.permuted([0, None, 1, 2]).map("less_equal", 0)
    if mask.rank != 2:
        raise UnsupportedError("the mask has not one, two or three axes")
    rows, columns = mask.shape
    is_whole = sym.equal(rows, batch) * sym.equal(columns, keys)
    # One column stands for no mask at all.
    is_blank = sym.equal(columns, 1) * sym.either(sym.equal(rows, 1), sym.equal(rows, batch))
    fits = sym.either(is_whole, is_blank if is_projecting else 0)
    b.require(fits, "the mask is {} by {}, not {} by {}", rows, columns, batch, keys, argument=True)
    mask = mask.restrided((batch, 1, 1, keys), lambda s: (s[0] * is_whole, 0, 0, s[1] * is_whole))
    return mask.map("less_equal", 0).map("and", from_size(is_whole, DType.BOOL))


def _penalties(b: Builder, is_masked: Tensor, value: float) -> Tensor:
    return b.dense(is_masked.map("where", constant(DType.FLOAT32, value), 0))


def _key_lengths(b: Builder, is_masked: Tensor) -> Tensor:
    """Up to the last key that is not masked. If all are, they share the weight."""
    batch, _, _, keys = is_masked.shape
    ends = is_masked.map("where", 0, position(is_masked.shape, 3).map("add", 1).expr)
    end = b.in_memory(b.reduce("max", ends, [3]).regrouped((batch,)))
    return b.dense(end.map("less_equal", 0).map("where", from_size(keys), end.expr))


def _attend(
    b: Builder,
    op: Operation,
    qkv: list[Tensor],
    past: Size,
    mask: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """A mask only adds ``mask_filter_value``, so a query whose keys are all masked sees them."""
    q, k, v = qkv
    step = attention_of(b, q, k, v, op.attribute("scale"))
    batch, *_, queries, keys = step.scores_shape
    value = op.attribute("mask_filter_value", -10000.0)
    causal = op.attribute("unidirectional", 0) == 1
    added = []
    if mask is not None:
        is_masked = b.once(
            _masked_keys, mask, (batch, queries, keys), op.type != "MultiHeadAttention"
        )
        added.append(b.once(_penalties, is_masked, value))
        if value < _DROWNS_SCORES and bias is None and not causal and is_masked.shape[2] == 1:
            step = replace(step, key_lengths=b.once(_key_lengths, is_masked))

    may_sink_all = bias is not None or (mask is not None and value < _DROWNS_SCORES)
    if causal and keys == past + queries and not may_sink_all:
        step = replace(step, causal=True, query_starts=Tensor((batch,), from_size(past)))
    elif causal:
        # ORT gives later keys the lowest score, which counts where no other is higher. It leaves
        # the last query's keys alone.
        shape = (added[0].shape[0] if added else 1, 1, queries, keys)
        query = position(shape, 2)
        last = query.map("less", from_size(queries - 1)).map(
            "where", query.map("add", from_size(past)).expr, from_size(keys)
        )
        is_later = last.map("less", position(shape, 3).expr)
        added = [is_later.map("where", MASKED, added[0].expr if added else 0)]
    if bias is not None:
        bias = require_sizes(b, bias, (*bias.shape[:2], queries, keys), "attention_bias")
        added.append(b.shareable(bias))
    return join_heads(b, emit_attention(b, with_score_mod(b, step, *added)))


def _require_supported(op: Operation) -> None:
    if op[0].rank != 3:
        raise UnsupportedError("the input has not three axes")
    if op.attribute("do_rotary", 0) or op.attribute("past_present_share_buffer", 0):
        raise UnsupportedError("do_rotary and past_present_share_buffer are not supported")


@operator("MultiHeadAttention", reads=Reads.MEMORY, domain=MICROSOFT, accepts=HALVES)
def lower_multi_head_attention(b: Builder, op: Operation) -> list[Tensor]:
    _require_supported(op)
    op.require_types(DType.FLOAT32)
    has_past = op.optional(6) is not None or op.optional(7) is not None
    if any(op.inputs[8:]) or op.wants(3):
        raise UnsupportedError("a shared cache, beams and the output qk are not supported")
    if op[1].rank != op[2].rank or (has_past and not (op[1].rank == 3 and op.wants(2))):
        raise UnsupportedError("the ranks of key and value differ, or do not go with a past")

    heads, qkv = op.attribute("num_heads", 0), [op[0], op[1], op[2]]
    if (bias := op.optional(3)) is not None:
        widths = [x.shape[2] if x.rank == 3 else heads * x.shape[-1] for x in qkv]
        bias = require_sizes(b, bias, [sum(widths)], "the bias")
        # Keys and values that come by head have had their bias.
        qkv = [
            with_bias(b, x, bias.sliced(0, sum(widths[:i]), widths[i])) if x.rank == 3 else x
            for i, x in enumerate(qkv)
        ]
    q, k, v = (split_heads(b, x, heads) for x in qkv)
    k = require_sizes(b, k, replaced(q.shape, 2, k.shape[2]), "the key")
    v = require_sizes(b, v, replaced(k.shape, 3, v.shape[3]), "the value")
    past: Size = 0
    if has_past:
        past = op[6].shape[min(2, op[6].rank - 1)]
        k, v = (
            after_past(b, require_sizes(b, given, replaced(x.shape, 2, past), "the past"), x)
            for given, x in ((op[6], k), (op[7], v))
        )
    return [_attend(b, op, [q, k, v], past, op.optional(4), op.optional(5)), k, v]


def _after_projection(
    b: Builder,
    op: Operation,
    x: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
) -> list[Tensor | None]:
    """From the queries, keys and values side by side."""
    x, heads = b.dense(with_bias(b, x, op[2])), op.attribute("num_heads", 0)
    widths = list(op.attribute("qkv_hidden_sizes", ()) or [sym.floordiv(x.shape[2], 3)] * 3)
    if len(widths) != 3 or widths[0] != widths[1] or sum(widths) != x.shape[2]:
        raise UnsupportedError("the weights' columns are not static, or do not fit the sizes")
    q, k, v = (split_heads(b, x.sliced(2, sum(widths[:i]), widths[i]), heads) for i in range(3))
    present, before = None, 0 if past is None else past.shape[min(3, past.rank - 1)]
    if past is not None or op.wants(1):
        if widths[1] != widths[2] or not op.wants(1) or (past and bias):
            raise UnsupportedError("a past needs a present, equal sizes and no attention_bias")
        present = split_heads(b, x.sliced(2, widths[0], 2 * widths[1]), 2 * heads)
        present = present.regrouped((k.shape[0], 2, *k.shape[1:])).swapped(0, 1)
        if past is not None:
            past = require_sizes(b, past, replaced(present.shape, 3, before), "the past")
            present = after_past(b, past, present)
            k, v = (present.sliced(0, i, 1).permuted(range(1, 5)) for i in range(2))
    return [_attend(b, op, [q, k, v], before, mask, bias), present]


def _weights(b: Builder, op: Operation) -> Tensor:
    _require_supported(op)
    return require_sizes(b, op[1], (op[0].shape[2], *op[1].shape[-1:]), "the weights")


@operator("Attention", reads=Reads.MEMORY, domain=MICROSOFT, accepts=HALVES)
def lower_projecting_attention(b: Builder, op: Operation) -> list[Tensor | None]:
    op.require_types(DType.FLOAT32)
    x = matmul(b, op[0], _weights(b, op))
    return _after_projection(b, op, x, op.optional(3), op.optional(4), op.optional(5))


@operator("QAttention", reads=Reads.MEMORY, domain=MICROSOFT)
def lower_quantized_attention(b: Builder, op: Operation) -> list[Tensor | None]:
    require_bytes(op, 0, 1)
    if op[3].count != 1:
        raise UnsupportedError("the input has several scales")
    weights = quantized(b, _weights(b, op), op[4], op.optional(7), 1)
    x = quantized_matmul(b, quantized(b, op[0], op[3], op.optional(6), 0), weights)
    return _after_projection(b, op, x, op.optional(5), op.optional(8), None)
