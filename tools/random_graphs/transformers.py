"""Steps that add ORT's fused operators for transformers, or an update of a cache."""

import numpy as np

from tools.random_graphs.draft import BAD, EMPTY, FEEDS, need

_FUSED = {"domain": "com.microsoft", "rounds": True}
_LOWEST = float(np.finfo(np.float32).min)


def _size(d, most):
    """Never 0, which crashes some of ORT's kernels."""
    return np.maximum(d.size(most=most, dynamic=0.8), 1)


def _finite(d, sizes, scale=1.0, constant=0.4):
    """Keys that no query sees are skipped, where ORT may multiply their NaN by zero."""
    return d.operand(
        sizes, constant=constant, contents=lambda shape, _: d.numbers.normal(0, scale, shape)
    )


def _numbers(d, sizes, low, high, dtype=np.int32, bad=()):
    """From ``low`` to ``high``, which may differ by feed. The bad feed may have one of ``bad``."""
    low, high = (np.broadcast_to(end, len(FEEDS)) for end in (low, high))

    def contents(shape, feed):
        array = np.array(d.numbers.integers(low[feed], high[feed], shape, endpoint=True))
        if feed == BAD and bad and array.size and d.chance(0.5):
            array.flat[d.random.randrange(array.size)] = d.choose(*bad)
        return array

    return d.operand(sizes, dtype, contents=contents)


def _first(d, results):
    first, *others = results if isinstance(results, list) else [results]
    d.open += others
    return first


def group_query_attention(d):
    shared, group, size = d.choose(1, 2), d.choose(1, 2, 3, 7), d.choose(8, 16, 32, 48)
    new, before = _size(d, d.choose(1, 4, 33)), d.size(most=130) * d.chance(0.7)
    batch = np.where((new > 1) & (before > 0), 1, _size(d, 3))
    total, spare = new + before, d.choose(0, 0, 5)
    rows = total + spare if spare else before
    widths = d.choose([group + 2], [group, 1, 1])
    inputs = [_finite(d, [batch, new, n * shared * size]) for n in widths]
    inputs += [None] * (3 - len(inputs)) + [_finite(d, [batch, shared, rows, size]) for _ in "kv"]
    least = np.where(before > 0, new - 1, 0)
    inputs.append(_numbers(d, [batch], least, total - 1, bad=(-1, total[BAD] + spare, 2**31 - 1)))
    inputs.append(_numbers(d, [1], total, total, bad=(0, -1)))
    rotary = size > 8 and d.chance(0.7)
    half, places = d.choose(8, size // 2), total.max() + spare
    inputs += [_finite(d, [places, half], 0.7) if rotary else None for _ in "cs"]
    has_ids = rotary and d.chance(0.3)
    inputs.append(
        _numbers(d, [batch, new], 0, places - new, np.int64, (-1, places)) if has_ids else None
    )
    stack = d.choose([1, 1], [batch, 1], [batch, shared * group])
    inputs.append(_finite(d, [*stack, new, total]) if d.chance(0.3) else None)
    inputs.append(_finite(d, [shared * group]) if d.chance(0.2) else None)
    attributes = {"num_heads": shared * group, "kv_num_heads": shared, "do_rotary": int(rotary)}
    attributes |= {"rotary_interleaved": d.choose(0, 1), "softcap": d.choose(0.0, 0.0, 3.0)}
    attributes |= {"local_window_size": d.choose(-1, -1, 1, 6, 70)}
    return _first(d, d.add("GroupQueryAttention", *inputs, outputs=3, **attributes, **_FUSED))


def _mask(d, batch, queries, keys):
    match d.choose("none", "ends", "keys", "pairs"):
        case "ends":
            return _numbers(d, [batch], 1, keys + 1, bad=(-1,))
        case "keys":
            return _numbers(d, [batch, keys], 0, 3)
        case "pairs":
            return _numbers(d, [batch, queries, keys], 0, 3)
    return None


def _masking(d, heads):
    # Near -10000, a float32 keeps too little of a score for two engines to agree.
    value = d.choose(-8.0, -1e9, _LOWEST)
    return {"num_heads": heads, "unidirectional": d.choose(0, 1), "mask_filter_value": value}


def multi_head_attention(d):
    heads, size = d.choose(1, 2, 3), d.size(most=24, dynamic=0)
    batch, queries = _size(d, 3), _size(d, 33)
    new, past = d.choose(queries, _size(d, 70)), d.size(most=70) * d.chance(0.4)
    inputs = [_finite(d, [batch, n, heads * size]) for n in (queries, new, new)]
    inputs.append(_finite(d, [3 * heads * size]) if d.chance(0.5) else None)
    inputs.append(_mask(d, batch, queries, past + new))
    inputs.append(_finite(d, [1, heads, queries, past + new]) if d.chance(0.3) else None)
    inputs += [_finite(d, [batch, heads, past, size]) for _ in range(2 * past.any())]
    count = 3 if past.any() else d.choose(1, 3)
    attributes = _masking(d, heads) | _FUSED
    return _first(d, d.add("MultiHeadAttention", *inputs, outputs=count, **attributes))


def _weights_of_bytes(d, rows, columns):
    """Values, scale and zero point. Their sums never saturate."""
    dtype, sizes = d.choose(np.int8, np.uint8), d.choose([], [columns])
    low = 0 if dtype == np.uint8 else -60
    zero = _numbers(d, sizes, low + 55, low + 65, dtype) if d.chance(0.8) else None
    return _numbers(d, [rows, columns], low, low + 120, dtype), _finite(d, sizes, 0.005), zero


def projecting_attention(d):
    heads, size, width = d.choose(1, 2), d.size(most=17, dynamic=0), d.size(most=33, dynamic=0)
    batch, length, before = _size(d, 3), _size(d, 49), d.size(most=33) * d.chance(0.3)
    columns, mask = 3 * heads * size, _mask(d, batch, length, before + length)
    past = _finite(d, [2, batch, heads, before, size]) if before.any() else None
    bias = _finite(d, [columns])
    if d.chance(0.5):
        x, weights = _finite(d, [batch, length, width]), _finite(d, [width, columns], 0.2, 0.9)
        op_type, inputs = "Attention", [x, weights, bias, mask, past]
    else:
        x = _numbers(d, [batch, length, width], 0, 255, np.uint8)
        weights, scale, zero = _weights_of_bytes(d, width, columns)
        op_type, inputs = "QAttention", [x, weights, bias, _finite(d, [], 0.01), scale, mask]
        inputs += [_numbers(d, [], 120, 136, np.uint8), zero, past]
    count = 2 if past else d.choose(1, 2)
    return _first(d, d.add(op_type, *inputs, outputs=count, **_masking(d, heads), **_FUSED))


def embedding(d):
    shape, hidden = [_size(d, 3), _size(d, 17)], d.choose(2, 8, 13, 48)
    ids = [_numbers(d, shape, 0, n - 1, bad=(-1, n)) for n in (9, 2)]
    sizes = [[9, hidden], [shape[1].max(), hidden], [2, hidden], [hidden], [hidden]]
    mask = _numbers(d, shape, 0, 1) if d.chance(0.7) else None
    if d.chance(0.5):
        tables = [d.constant(d.numbers.normal(size=s), np.float32) for s in sizes]
        op_type, rest = "EmbedLayerNormalization", []
    else:
        tables = [d.constant(d.numbers.integers(0, 256, s), np.uint8) for s in sizes]
        op_type, rest = "QEmbedLayerNormalization", [d.constant(0.01, np.float32)] * 5
        rest += [_numbers(d, [], 0, 255, np.uint8) for _ in sizes]
    return _first(d, d.add(op_type, *ids, *tables, mask, *rest, outputs=2, epsilon=0.01, **_FUSED))


def matmul_of_bytes(d):
    rows, (depth, columns) = d.shape(d.choose(1, 2)), (d.size(dynamic=0) for _ in "kn")
    weights, scale, zero = _weights_of_bytes(d, depth, columns)
    bias = _finite(d, [columns]) if d.chance(0.5) else None
    if d.chance(0.5):
        x = _finite(d, [*rows, depth])
        return d.add("DynamicQuantizeMatMul", x, weights, scale, zero, bias, **_FUSED)
    x, x_zero = (_numbers(d, sizes, 0, 255, np.uint8) for sizes in ([*rows, depth], []))
    inputs = x, weights, _finite(d, [], 0.01), scale, x_zero, zero, bias
    return d.add("MatMulIntegerToFloat", *inputs, **_FUSED)


def tensor_scatter(d):
    need(d.opset >= 24)
    cache = d.pick(ranks=range(2, 5))
    axis, mode = d.random.randrange(1, cache.rank), d.choose("linear", "circular")
    rows = cache.sizes[axis]
    need(mode == "linear" or rows[EMPTY] > 0)
    new = np.minimum(d.size(most=9), rows)
    update = d.operand([*cache.sizes[:axis], new, *cache.sizes[axis + 1 :]], cache.dtype)
    last = rows - new if mode == "linear" else 300
    starts = _numbers(d, cache.sizes[:1], 0, last, np.int64, (-1, rows[BAD] + 1))
    return d.add("TensorScatter", cache, update, starts, axis=axis, mode=mode)


STEPS = {group_query_attention: 2, multi_head_attention: 1, projecting_attention: 1}
STEPS |= {embedding: 1, matmul_of_bytes: 1, tensor_scatter: 1}
