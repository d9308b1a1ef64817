"""GroupQueryAttention: rotary embeddings, the update of a cache, and attention over that cache."""

from __future__ import annotations

from dataclasses import dataclass, replace

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import cast, compute, constant, from_size
from omep.compilers.embedded.ir.attention import Attention
from omep.compilers.embedded.ir.tensor import Tensor, position, replaced
from omep.compilers.embedded.ops.contrib.sliding_cache import Keys, slide
from omep.compilers.embedded.ops.nn.attention import (
    attention_of,
    by_head,
    emit_attention,
    join_heads,
    require_sizes,
    split_heads,
    with_score_mod,
)
from omep.compilers.embedded.ops.nn.cache import updated
from omep.compilers.embedded.ops.nn.rotary import rotate, rows_at
from omep.compilers.embedded.ops.registry import MICROSOFT, Operation, Reads, operator
from omep.compilers.embedded.selection.table import emit_for_kernel
from omep.graph import symbolic as sym
from omep.graph.model import HALVES, DType
from omep.graph.symbolic import Size

_PAST_KEY, _PAST_VALUE, _SEQLENS, _TOTAL, _COS, _SIN, _POSITIONS, _BIAS, _SINKS = range(3, 12)


@dataclass(frozen=True)
class _Lengths:
    """Where the new tokens belong. All layers share it, and so do its checks."""

    total: Size
    #: Whether the tokens are the whole sequences, which may then be padded at the end.
    is_prompt: Size
    #: For each sequence: its keys, and the position of its first query.
    keys: Tensor
    starts: Tensor
    shortest: Size
    longest: Size


def _lengths(b: Builder, seqlens: Tensor, total_input: Tensor, batch: Size, new: Size) -> _Lengths:
    if seqlens.rank == 0 or total_input.count != 1:
        raise UnsupportedError("seqlens_k is a scalar, or total_sequence_length is not one number")
    b.require_equal(seqlens.count, batch, "the numbers of lengths and sequences", argument=True)
    (total,) = b.sizes(total_input)
    is_prompt = sym.equal(total, new)
    fits = sym.less(0, new) * (1 - sym.less(total, new))
    b.require(fits, "{} new tokens do not fit total_sequence_length {}", new, total, argument=True)
    is_allowed = sym.either(is_prompt, sym.equal(new, 1), sym.equal(batch, 1))
    b.require(is_allowed, "several tokens after a past need a batch of one", argument=True)

    keys = b.reshape(seqlens, (batch,))
    keys = b.dense(Tensor(keys.shape, cast(keys.expr, DType.INT64)).map("add", 1))
    (shortest,), (longest,) = (b.sizes(b.reduce(end, keys, [0])) for end in ("min", "max"))
    least = sym.select(is_prompt, 1, new)
    message = "seqlens_k has {}, which is less than {}"
    b.require(1 - sym.less(shortest, least), message, shortest - 1, least - 1, argument=True)
    starts = b.dense(keys.map("sub", from_size(new)).map("mul", from_size(1 - is_prompt)))
    return _Lengths(total, is_prompt, keys, starts, shortest, longest)


def _positions(b: Builder, ids: Tensor | None, lengths: _Lengths, new: Size) -> Tensor:
    shape = (lengths.keys.shape[0], new)
    if ids is None:
        return b.dense(position(shape, 1).map("add", lengths.starts.permuted([0, None]).expr))
    if ids.rank != 2:
        raise UnsupportedError("position_ids is no matrix")
    fits = sym.equal(ids.shape[0], shape[0]) * (1 - sym.less(ids.shape[1], new))
    b.require(fits, "position_ids is {} by {}, not {} by {}", *ids.shape, *shape, argument=True)
    # ORT counts on from the very first id in a prompt. Later it reads them as if they had no gaps.
    step = 1 - lengths.is_prompt
    given = b.dense(ids).restrided(shape, lambda _: (new * step, step))
    counted = position(shape, 1).map("mul", from_size(lengths.is_prompt))
    return b.dense(given.map("add", counted.expr))


def _tables(b: Builder, op: Operation, lengths: _Lengths, new: Size, size: int) -> list[Tensor]:
    """The cosines and sines of the new tokens."""
    cos, sin = op[_COS], require_sizes(b, op[_SIN], op[_COS].shape, "sin_cache")
    if cos.rank != 2:
        raise UnsupportedError("cos_cache is no matrix")
    rows, half = cos.shape
    fits = sym.less(0, half) * sym.less(2 * half, size + 1)
    b.require(fits, "cos_cache has {} columns for heads of {}", half, size, argument=True)
    needed = sym.maximum(lengths.total, lengths.longest)
    b.require(
        1 - sym.less(rows, needed), "cos_cache has {} rows of {}", rows, needed, argument=True
    )
    positions = b.once(_positions, op.optional(_POSITIONS), lengths, new)
    return [b.once(rows_at, table, positions) for table in (cos, sin)]


def _queries_keys_values(b: Builder, op: Operation, lengths: _Lengths) -> list[Tensor]:
    """As [batch, head, length, size], rotated."""
    heads, shared = op.attribute("num_heads", 0), op.attribute("kv_num_heads", 0)
    is_packed = op.optional(1) is None and op.optional(2) is None
    x = split_heads(b, op[0], heads + 2 * shared * is_packed)
    batch, _, new, size = x.shape
    if not isinstance(size, int) or min(heads, shared) <= 0:
        raise UnsupportedError("the size of the heads is not static")
    if is_packed:
        # Queries and keys lie side by side, so one loop rotates both.
        turned, v = [x.sliced(1, 0, heads + shared)], x.sliced(1, heads + shared, shared)
    else:
        # A layer that reads another's cache has no keys of its own.
        own = op[1].shape[min(1, op[1].rank - 1)]
        is_reader = sym.equal(own, 0) if op.optional(_PAST_KEY) else 0
        message = "there are {} queries but {} keys"
        b.require(sym.either(sym.equal(own, new), is_reader), message, new, own, argument=True)
        k, v = (
            split_heads(b, require_sizes(b, op[i], (batch, own, shared * size), name), shared)
            for i, name in ((1, "key"), (2, "value"))
        )
        turned = [x, k]
    if op.attribute("do_rotary", 0) == 1:
        tables = _tables(b, op, lengths, new, size)
        interleaved = op.attribute("rotary_interleaved", 0) == 1
        turned = [
            rotate(b, y, *(t.sliced(1, 0, y.shape[2]) for t in tables), interleaved=interleaved)
            for y in turned
        ]
    if is_packed:
        turned = [turned[0].sliced(1, 0, heads), turned[0].sliced(1, heads, shared)]
    return [*turned, v]


def _pasts(b: Builder, op: Operation, new: Tensor) -> list[Tensor]:
    if op.optional(_PAST_KEY) is None and op.optional(_PAST_VALUE) is None:
        return []
    if op[_PAST_KEY].rank != 4:
        raise UnsupportedError("the past has not four axes")
    shape = replaced(new.shape, 2, op[_PAST_KEY].shape[2])
    return [require_sizes(b, op[at], shape, "the past") for at in (_PAST_KEY, _PAST_VALUE)]


def _appended(b: Builder, op: Operation, lengths: _Lengths, k: Tensor, v: Tensor) -> Keys:
    pasts = _pasts(b, op, k)
    past, new, total = pasts[0].shape[2] if pasts else 0, k.shape[2], lengths.total
    rows = sym.maximum(total, past)
    # Either the cache has room for all the tokens, or it grows by the new ones.
    fits = sym.either(sym.equal(rows, past), sym.equal(rows, past + new))
    message = "total_sequence_length {} fits neither a past of {} nor that and {} new tokens"
    b.require(fits, message, total, past, new, argument=True)
    message, last = "seqlens_k has {}, which is beyond a cache of {}", lengths.longest - 1
    b.require(sym.less(last, rows), message, last, rows, argument=True)

    starts = lengths.starts
    if new != op[0].shape[1]:
        is_reader = from_size(sym.equal(new, 0), DType.BOOL)
        starts = Tensor(starts.shape, compute("where", is_reader, lengths.keys.expr, starts.expr))
    if pasts:
        k, v = (updated(b, *pair, starts, rows) for pair in zip(pasts, (k, v), strict=True))
    return Keys(k.shape[0], b.dense(k), b.dense(v), lengths.starts, lengths.keys)


def _slid(b: Builder, op: Operation, lengths: _Lengths, k: Tensor, v: Tensor) -> tuple[Keys, Keys]:
    new, window = op[0].shape[1], op.attribute("local_window_size", -1)
    if window <= 0 or op.optional(_PAST_KEY) is None or op.optional(_BIAS) is not None:
        raise UnsupportedError("a sliding cache needs a window and a past, and no attention_bias")
    k, v = (require_sizes(b, x, replaced(x.shape, 2, new), "the key") for x in (k, v))
    message = "seqlens_k has {}, too few for {} new tokens"
    fits = 1 - sym.less(lengths.shortest, new)
    b.require(fits, message, lengths.shortest - 1, new, argument=True)
    return slide(b, _pasts(b, op, k), [k, v], lengths.keys, window)


def _attention(b: Builder, op: Operation, lengths: _Lengths, q: Tensor, keys: Keys) -> Attention:
    k, v, biases = keys.k, keys.v, []
    if (bias := op.optional(_BIAS)) is not None:
        shape = (*bias.shape[:2], q.shape[2], lengths.total)
        biases.append(b.in_memory(require_sizes(b, bias, shape, "attention_bias")))
        message, last = "seqlens_k has {}, which is beyond attention_bias", lengths.longest - 1
        b.require(sym.less(last, lengths.total), message, last, argument=True)
        k, v = (x.sliced(2, 0, lengths.total) for x in (k, v))
    sinks = op.optional(_SINKS)
    if sinks is None and op.attribute("smooth_softmax", 0) == 1:
        sinks = Tensor(q.shape[1:2], constant(DType.FLOAT32, 0))
    window, cap = op.attribute("local_window_size", -1), op.attribute("softcap", 0.0)
    # ORT has two kernels, which differ in what padded and wholly masked queries give.
    is_tiled = cap <= 0 and sinks is None and k.dtype == DType.FLOAT32
    step = replace(
        attention_of(b, q.sliced(0, 0, keys.sequences), k, v, op.attribute("scale")),
        causal=bool(op.attribute("causal", 1)),
        window=window if window > 0 else None,
        clamps_window=window > 0 and not is_tiled,
        query_starts=keys.starts,
        key_lengths=keys.lengths,
        sinks=sinks and require_sizes(b, sinks, q.shape[1:2], "head_sink"),
        masked_is_zero=is_tiled,
    )
    return with_score_mod(b, step, *biases, cap=cap)


def _require_supported(op: Operation) -> None:
    op.require_types(DType.FLOAT32)
    if op[0].rank != 3:
        raise UnsupportedError("the query has not three axes")
    if op.optional(_PAST_KEY) is not None:
        op.require_types(DType.FLOAT32, *HALVES, position=_PAST_KEY)
    if any(op.inputs[_SINKS + 1 :]) or op.attribute("kv_cache_bit_width", 0):
        raise UnsupportedError("a quantized cache, norms and query_seqlens are not supported")
    if op.attribute("qk_output", 0):
        raise UnsupportedError("qk_output is not supported")
    window = op.attribute("local_window_size", -1)
    if window == 0 or (window > 0 and not op.attribute("causal", 1)):
        raise UnsupportedError("the window is empty, or is not causal")


@operator("GroupQueryAttention", reads=Reads.MEMORY, domain=MICROSOFT, accepts=HALVES)
def lower_group_query_attention(b: Builder, op: Operation) -> list[Tensor]:
    _require_supported(op)
    batch, new, _ = op[0].shape
    lengths = b.once(_lengths, op[_SEQLENS], op[_TOTAL], batch, new)
    q, k, v = _queries_keys_values(b, op, lengths)
    if not op.attribute("sliding_window_cache", 0):
        present = _appended(b, op, lengths, k, v)
        result = emit_attention(b, _attention(b, op, lengths, q, present))
        return [join_heads(b, result), present.k, present.v]

    present, copy = _slid(b, op, lengths, k, v)
    target = attention_of(b, q, k, v, None).target
    for keys in (present, copy):
        if keys.sequences != 0:
            step = _attention(b, op, lengths, q, keys)
            emit_for_kernel(b, replace(step, target=target.sliced(0, 0, keys.sequences)))
    return [join_heads(b, by_head(b, target)), present.k, present.v]
