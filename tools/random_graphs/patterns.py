"""Steps that add a pattern which the compiler fuses, or one that only looks like it."""

import math

import numpy as np

from tools.random_graphs.draft import FLOAT, need
from tools.random_graphs.operators import is_modest, matmul, maybe_transposed
from tools.random_graphs.shapes import size_of, vector

_MICROSOFT = "com.microsoft"


def _number(d, usual):
    """Now and then another constant than the pattern's."""
    return d.constant(usual * d.choose(*[1] * 6, 1.5, -1), np.float32)


def gelu(d):
    x = matmul(d) if d.chance(0.4) else d.pick(FLOAT)
    gate = d.add("Erf", d.add("Div", x, _number(d, math.sqrt(2))), rounds=True)
    factor = d.choose(x, x, x, d.partner(x))
    return d.add("Mul", d.add("Mul", factor, d.add("Add", gate, _number(d, 1))), _number(d, 0.5))


def layer_norm(d):
    x = d.pick(FLOAT, range(1, 5))

    def mean(value):
        axes = [-1] if d.chance(0.8) else d.axes(x.rank)
        return d.add_with_axes("ReduceMean", value, axes, 18, rounds=True)

    centred = d.add("Sub", x, mean(x)) if d.chance(0.8) else x
    variance = mean(d.add("Pow", centred, d.constant(2, np.float32)))
    root = d.add("Sqrt", d.add("Add", variance, d.constant(0.01, np.float32)))
    return d.add("Mul", d.add("Div", centred, root), d.partner(x))


def spelled_softmax(d):
    x = d.pick(FLOAT, range(1, 5))
    need(x.always(is_modest) and x.always(lambda a: a == a))
    axes = [[-1] if d.chance(0.7) else d.axes(x.rank) for _ in range(2)]
    powers = d.add(
        "Exp", d.add("Sub", x, d.add_with_axes("ReduceMax", x, axes[0], 18)), rounds=True
    )
    return d.add("Div", powers, d.add_with_axes("ReduceSum", powers, axes[1], 13))


def epilogue(d):
    x = matmul(d)
    if x.rank > 1 and d.chance(0.2):
        x = d.add("Transpose", x, perm=d.random.sample(range(x.rank), x.rank))
    x = d.add(d.choose("Add", "Add", "Mul"), x, d.partner(x))
    x = d.add(d.choose("Relu", "Tanh", "Abs"), x, rounds=True) if d.chance(0.5) else x
    return d.add("Add", d.partner(x), x) if d.chance(0.5) else x


def _heads(d, batch, length, size):
    """Perhaps cut from one wider tensor, as a transformer does."""
    if len(batch) != 2 or batch[1].min() == 0 or d.chance(0.5):
        return maybe_transposed(d, [*batch, length, size])
    x = d.operand([batch[0], length, batch[1] * size])
    shape = vector(d, [size_of(d, x, 0), size_of(d, x, 1), -1, int(size[0])])
    return d.add("Transpose", d.add("Reshape", x, shape), perm=[0, 2, 1, 3])


def _masked(d, scores):
    sizes = d.broadcastable(scores.sizes, lower_rank=d.chance(0.3))
    hidden = d.constant(d.choose(-np.inf, -1e30, np.finfo(np.float32).min), np.float32)
    match d.choose("bias", "where", "added where", "none"):
        case "bias":
            return d.add("Add", scores, maybe_transposed(d, sizes))
        case "where":
            return d.add("Where", d.operand(sizes, np.bool_), scores, hidden)
        case "added where":
            bias = d.add("Where", d.operand(sizes, np.bool_), d.constant(0, np.float32), hidden)
            return d.add("Add", scores, bias)
    return scores


def attention(d):
    batch = [d.size(most=3) for _ in range(d.choose(0, 1, 2, 2, 2))]
    queries, keys = d.size(most=49, dynamic=0.8), d.size(dynamic=0.8)
    size, value_size = (d.size(most=24, dynamic=0.05) for _ in range(2))

    def some_batch():
        return d.broadcastable(batch, lower_rank=d.chance(0.3)) if d.chance(0.25) else batch

    q, k = _heads(d, some_batch(), queries, size), _heads(d, some_batch(), keys, size)
    k = d.add("Transpose", k, perm=[*range(k.rank - 2), k.rank - 1, k.rank - 2])
    if d.chance(0.3):
        q, k = (d.add("Mul", x, _number(d, 0.6)) for x in (q, k))
    scores = d.add("MatMul", q, k, rounds=True)
    if d.chance(0.6):
        scores = d.add(d.choose("Mul", "Div"), scores, _number(d, 0.7))
    weights = d.add("Softmax", _masked(d, scores), axis=d.choose(*[-1] * 9, -2))
    v = _heads(d, some_batch(), keys, value_size)
    # A row of zeros gives zeros here, and in ORT NaN if a value is not finite.
    if d.chance(0.6) and v.always(np.isfinite):
        instead = d.constant(d.choose(0, 0, 0, 1), np.float32)
        weights = d.add("Where", d.add("IsNaN", weights), instead, weights)
    if d.chance(0.1):
        weights = d.add("Mul", weights, d.partner(weights))
    return d.add("MatMul", weights, v)


def attention_operator(d):
    need(d.opset >= 23)
    batch, queries, keys = d.size(most=3), d.size(most=33), d.size(most=70)
    shared, group, size = d.choose(1, 2), d.choose(1, 2), d.size(most=17, dynamic=0)
    heads, flat = shared * group, d.chance(0.5)
    inputs = [
        d.operand([batch, length, count * size] if flat else [batch, count, length, size])
        for count, length in ((heads, queries), (shared, keys), (shared, keys))
    ]
    past = d.size(most=9) * d.chance(0.4)
    stack = d.choose([], [batch, 1], [batch, heads], [1, heads])
    mask = d.operand([*stack, queries, past + keys], d.choose(np.bool_, np.float32))
    inputs.append(mask if d.chance(0.8) and inputs[2].always(np.isfinite) else None)
    inputs += [d.operand([batch, shared, past, size]) for _ in range(2 * past.any())]
    need(all(value.always(np.isfinite) for value in inputs[5:]) or not inputs[3])
    attributes = {"q_num_heads": heads, "kv_num_heads": shared} if flat else {}
    # Later keys are skipped, where ORT multiplies their NaN by zero.
    is_causal = d.chance(0.7) and all(x.always(np.isfinite) for x in inputs if x)
    attributes |= {"is_causal": int(is_causal), "softcap": d.choose(0.0, 0.0, 2.0)}
    attributes |= {"qk_matmul_output_mode": d.choose(0, 1, 3)}
    count = d.choose(3, 3, 4)
    result, *others = d.add("Attention", *inputs, rounds=True, outputs=count, **attributes)
    d.open += others
    return result


def rotary(d):
    batch, length, heads, half = d.size(most=3), d.size(most=17), d.choose(1, 3), d.choose(2, 5, 8)
    size = 2 * half + d.choose(0, 0, 4)
    flat = d.chance(0.5)
    x = d.operand([batch, length, heads * size] if flat else [batch, heads, length, size])
    tables = [d.operand([20, half]) for _ in range(2)]
    positions = d.add("Abs", d.indices([batch, length], [np.full_like(batch, 19)]))
    attributes = {"num_heads": heads, "rotary_embedding_dim": 2 * half}
    attributes |= {"interleaved": d.choose(0, 1), "rounds": True}
    if d.chance(0.5):
        return d.add("RotaryEmbedding", x, positions, *tables, domain=_MICROSOFT, **attributes)
    return d.add("RotaryEmbedding", x, *tables, positions, **attributes)


def fused_by_ort(d):
    x = d.pick(FLOAT, range(2, 5))
    op_type = d.choose("BiasGelu", "FastGelu", "QuickGelu", "FusedMatMul", "SkipLayerNormalization")
    inputs, attributes = [x, d.operand(x.sizes[-1:])], {}
    if op_type == "QuickGelu":
        inputs = [x]
    elif op_type == "FusedMatMul":
        inputs, attributes = [x, d.operand([d.size(), x.sizes[-1]])], {"transB": 1, "alpha": 0.5}
    elif op_type == "SkipLayerNormalization":
        op_type = d.choose(op_type, "SkipSimplifiedLayerNormalization")
        vectors = [d.operand(x.sizes[-1:]) for _ in range(d.choose(1, 2))]
        inputs, attributes = [x, d.operand(x.sizes), *vectors], {"epsilon": 0.01}
    return d.add(op_type, *inputs, domain=_MICROSOFT, rounds=True, **attributes)


STEPS = {gelu: 1, layer_norm: 2, spelled_softmax: 1, epilogue: 3, attention: 4}
STEPS |= {attention_operator: 2, rotary: 1, fused_by_ort: 1}
