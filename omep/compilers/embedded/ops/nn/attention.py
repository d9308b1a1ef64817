"""The Attention operator, and what ORT's attention operators share with it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import cast, compute, from_size
from omep.compilers.embedded.ir.attention import MASKED, SCORE, Attention
from omep.compilers.embedded.ir.expr import Expr
from omep.compilers.embedded.ir.tensor import Shape, Tensor, empty
from omep.compilers.embedded.ops.registry import Operation, Reads, operator
from omep.compilers.embedded.ops.tensor.slicing import concatenate
from omep.compilers.embedded.selection import unfused_attention
from omep.compilers.embedded.selection.table import emit_for_kernel
from omep.graph import symbolic as sym
from omep.graph.model import HALVES, DType
from omep.graph.symbolic import Size

#: Microseconds for a multiply-add.
_SHOWING_LOSS = 1.2e-5


def split_heads(b: Builder, x: Tensor, heads: int) -> Tensor:
    """From [batch, length, hidden] to [batch, head, length, size]. Four axes stay as they are."""
    if x.rank == 4:
        return x
    if x.rank != 3 or heads <= 0:
        raise UnsupportedError("an input has neither four axes, nor three and a number of heads")
    size = sym.floordiv(x.shape[2], heads)
    b.require_equal(size * heads, x.shape[2], "the heads' total and the hidden size")
    return b.reshape(x, (*x.shape[:2], heads, size)).swapped(1, 2)


def join_heads(b: Builder, x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return b.reshape(x.swapped(1, 2), (batch, length, heads * size))


def require_sizes(b: Builder, x: Tensor, shape: Sequence[Size], what: str) -> Tensor:
    """The tensor with these very sizes. Others raise InvalidArgument."""
    if x.rank != len(shape):
        raise UnsupportedError(f"{what} has not {len(shape)} axes")
    for have, want in zip(x.shape, shape, strict=True):
        b.require_equal(have, want, f"the given and the right size of {what}", argument=True)
    return x.restrided(shape, lambda strides: strides)


def attention_of(b: Builder, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Attention:
    """The step, not yet emitted, for operands of [batch, head, length, size] whose sizes agree.

    Its tensors have an axis for the heads of the keys, and one for the heads that share each.
    """
    (batch, heads, queries, size), (_, shared, keys, _) = q.shape, k.shape
    group = sym.floordiv(heads, shared)
    b.require_equal(group * shared, heads, "the query heads and a multiple of the key heads")
    if not isinstance(size, int) or not isinstance(group, int) or 0 in (size, group):
        raise UnsupportedError("the number or the size of the heads is not static")

    # Stored by token, a projection's bias joins its epilogue, and padded tokens can be skipped.
    q, k, v = (x if x.is_view else b.contiguous_along(x, -1) for x in (q, k, v))

    def for_each_head(x: Tensor) -> Tensor:
        x = x.restrided((batch, shared, keys, x.shape[3]), lambda strides: strides)
        return x.permuted([0, 1, None, 2, 3]).broadcast_to((batch, shared, group, *x.shape[2:]))

    # The heads of a token lie together, so joining them costs nothing.
    target = empty(DType.FLOAT32, (batch, shared, group, queries, v.shape[3]), [0, 3, 1, 2, 4])
    q = b.reshape(q, (batch, shared, group, queries, size))
    return Attention(target, q, for_each_head(k), for_each_head(v), scale or 1 / math.sqrt(size))


def by_head(b: Builder, x: Tensor) -> Tensor:
    """One of the step's tensors as [batch, head, ...]."""
    batch, shared, group, *rest = x.shape
    return b.reshape(x, (batch, shared * group, *rest))


def emit_attention(b: Builder, step: Attention) -> Tensor:
    """The result, as [batch, head, length, size]."""
    emit_for_kernel(b, step)
    return by_head(b, step.target)


def soft_capped(scores: Expr, cap: float) -> Expr:
    return compute("mul", compute("tanh", compute("div", scores, cap)), cap) if cap > 0 else scores


def with_score_mod(b: Builder, step: Attention, *biases: Tensor, cap: float = 0) -> Attention:
    """Caps the scores, and then adds each [batch or 1, heads or 1, queries or 1, keys]."""
    batch, shared, group, queries, keys = shape = step.scores_shape
    scores = soft_capped(SCORE, cap)
    for bias in biases:
        spread = b.broadcast_one_way(bias, (batch, shared * group, queries, keys))
        scores = compute("add", scores, b.reshape(spread, shape).expr)
    return step if scores is SCORE else replace(step, score_mod=Tensor(shape, scores))


def after_past(b: Builder, past: Tensor, new: Tensor) -> Tensor:
    """The present keys or values, in the type of the past."""
    return concatenate(b, [past, Tensor(new.shape, cast(new.expr, past.dtype))], -2)


def _given_mask(b: Builder, mask: Tensor, matrix: Shape) -> Tensor:
    if not 2 <= mask.rank <= 4 or mask.dtype not in (DType.BOOL, DType.FLOAT32):
        raise UnsupportedError("the mask's rank or type is not supported")
    for axis in (-2, -1):
        b.require_equal(mask.shape[axis], matrix[axis], "the sizes of the mask and the scores")
    mask = b.shareable(mask).permuted([*[None] * (4 - mask.rank), *range(mask.rank)])
    mask = mask.restrided((*mask.shape[:2], *matrix), lambda strides: strides)
    if mask.dtype == DType.BOOL:
        return Tensor(mask.shape, compute("where", mask.expr, 0, MASKED))
    return mask


def _with_positions(b: Builder, op: Operation, step: Attention, past: Size) -> Attention:
    batch, *_, queries, keys = step.scores_shape
    # In ORT, a single query that follows a past sees every key.
    start = sym.select(sym.equal(queries, 1) * sym.less(0, past), keys, past)
    starts = None if start == 0 else Tensor((batch,), from_size(start))
    if (lengths := op.optional(6)) is not None:
        if lengths.rank != 1 or op.optional(4) is not None:
            raise UnsupportedError("nonpad_kv_seqlen is no vector, or comes with a past")
        b.require_equal(lengths.shape[0], batch, "the numbers of lengths and of sequences")
        b.require_all(lengths.map("less", 0).map("not"), "a length is negative")
        b.require_all(lengths.map("less_equal", from_size(keys)), "a length is too large")
        lengths = lengths.restrided((batch,), lambda strides: strides)
        starts = lengths.map("sub", from_size(queries))
    causal = op.attribute("is_causal", 0) == 1
    return replace(
        step, causal=causal, query_starts=starts if causal else None, key_lengths=lengths
    )


def _shown_scores(b: Builder, op: Operation, step: Attention) -> Tensor:
    scores, mode = (
        unfused_attention.scaled_scores(b, step),
        op.attribute("qk_matmul_output_mode", 0),
    )
    if mode == 1:
        scores = Tensor(scores.shape, soft_capped(scores.expr, op.attribute("softcap", 0.0)))
    elif mode == 2:
        scores = unfused_attention.masked_scores(step, scores, MASKED)
    elif mode == 3:
        scores = unfused_attention.weights_of(b, step, scores)
    # The kernel computes them again, so showing them costs a matmul that ORT does not pay for.
    b.gain -= sym.hint(step.multiplications) * _SHOWING_LOSS
    return by_head(b, scores)


@operator("Attention", reads=Reads.MEMORY, accepts=HALVES)
def lower_attention(b: Builder, op: Operation) -> list[Tensor]:
    if op.opset >= 25:
        raise UnsupportedError("from opset 25 on, ORT expands it, and the parts are compiled")
    for operand in range(3):
        op.require_types(DType.FLOAT32, position=operand)
    q = split_heads(b, op[0], op.attribute("q_num_heads", 0))
    k, v = (split_heads(b, op[i], op.attribute("kv_num_heads", 0)) for i in (1, 2))
    past: Size = 0
    if op.optional(4) is not None or op.optional(5) is not None:
        if op[4].rank != 4 or op[5].rank != 4:
            raise UnsupportedError("the past has not four axes")
        k, v = after_past(b, op[4], k), after_past(b, op[5], v)
        past = op[4].shape[2]
    for x in (k, v):
        for have, want in zip(x.shape[:3], (q.shape[0], *k.shape[1:3]), strict=True):
            b.require_equal(have, want, "the sizes of queries, keys and values")
    size = b.require_equal(q.shape[3], k.shape[3], "the sizes of queries and keys")
    q, k = (x.restrided((*x.shape[:3], size), lambda strides: strides) for x in (q, k))
    b.require(sym.less(0, q.count * k.shape[2] * v.shape[3]), "an input is empty")

    step = attention_of(b, q, k, v, None)
    step = replace(step, scale=op.attribute("scale", step.scale), masked_is_zero=True)
    masks = [_given_mask(b, op[3], step.scores_shape[-2:])] if op.optional(3) else []
    step = with_score_mod(b, step, *masks, cap=op.attribute("softcap", 0.0))
    step = _with_positions(b, op, step, past)
    result = emit_attention(b, step)
    results = [join_heads(b, result) if op[0].rank == 3 else result, k, v]
    return [*results, _shown_scores(b, op, step)] if op.wants(3) else results
