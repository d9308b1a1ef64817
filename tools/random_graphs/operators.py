"""Steps that add one operator to a draft, and return its result."""

import numpy as np

from tools.random_graphs.draft import ANY, FLOAT, NUMBERS, is_static, need

REAL = (*FLOAT * 6, np.float64)
WIDE = (*REAL, np.int32, np.int64)
INTEGERS = (np.int64, np.int32, np.uint8, np.int8)
#: The checker keeps this one on ORT, so that regions are cut at known types.
EXCLUDED = "Neg"


def is_modest(array):
    return ~np.isfinite(array) | (np.abs(array.astype(float)) < 60)


def smooth_function(d):
    x = d.pick(REAL)
    need(x.always(is_modest))
    op_type = d.choose(
        *("Exp", "Tanh", "Erf", "Sigmoid", "Gelu", "Softplus", "Softsign", "Elu", "Selu", "Mish"),
        *("Celu", "HardSigmoid", "HardSwish", "LeakyRelu", "Sin", "Cos", "Atan", "Swish", "Asinh"),
    )
    return d.add(op_type, x, rounds=True)


def steep_function(d):
    op_type = d.choose("Log", "Sqrt", "Reciprocal", "Acos", "Atanh", "Tan", "Asin", "Acosh")
    x = d.pick(REAL, exact=True)
    return d.add(op_type, d.add("Abs", x) if d.chance(0.6) else x, rounds=True)


def step_function(d):
    op_type = d.choose("Floor", "Ceil", "Round", "Sign", "IsNaN", "IsInf", "Shrink")
    return d.add(op_type, d.pick(NUMBERS, exact=True))


def plain_function(d):
    return d.add(d.choose("Abs", "Relu", "Identity", "Dropout"), d.pick(NUMBERS))


def arithmetic(d):
    x = d.pick(NUMBERS)
    operands = d.random.sample([x, d.partner(x)], 2)
    op_type = d.choose("Add", "Add", "Sub", "Mul", "Mul", "Max", "Min", "Sum", "Mean", "PRelu")
    if op_type in ("Max", "Min", "Sum", "Mean") and d.chance(0.3):
        operands.append(d.partner(x))
    return d.add(op_type, *operands, rounds=op_type in ("Mean", "Sum"))


def division(d):
    x = d.pick(NUMBERS, exact=True)
    divisor = d.partner(x, exact=True)
    if x.dtype.kind != "f" and d.chance(0.8):
        divisor = d.constant(np.array(d.choose(2, 3, -4, 7, -1)).astype(x.dtype))
    if d.chance(0.6):
        return d.add("Div", x, divisor, rounds=True)
    return d.add("Mod", x, divisor, fmod=int(x.dtype.kind == "f" or d.chance(0.5)))


def power(d):
    x = d.pick(WIDE, exact=True)
    need(x.always(is_modest))
    exponent = d.choose(2, 3, 1, 0, 4, *([0.5, -1, -0.5, 1.7] if x.dtype.kind == "f" else []))
    return d.add("Pow", x, d.constant(exponent, x.dtype), rounds=True)


def comparison(d):
    x = d.pick(NUMBERS, exact=True)
    op_type = d.choose("Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Equal")
    return d.add(op_type, x, d.partner(x, exact=True))


def logic(d):
    x = d.pick((np.bool_,))
    if d.chance(0.3):
        return d.add("Not", x)
    return d.add(d.choose("And", "Or", "Xor"), x, d.partner(x))


def bitwise(d):
    x = d.pick(INTEGERS)
    if d.chance(0.3):
        return d.add("BitShift", x, d.partner(x), direction=d.choose("LEFT", "RIGHT"))
    return d.add(d.choose("BitwiseAnd", "BitwiseOr", "BitwiseXor"), x, d.partner(x))


def where(d):
    x = d.pick(NUMBERS)
    return d.add("Where", d.partner(x, np.bool_), *d.random.sample([x, d.partner(x)], 2))


def clip(d):
    x = d.pick(NUMBERS)
    return d.add("Clip", x, *(d.operand([], x.dtype) if d.chance(0.7) else None for _ in "lh"))


def cast(d):
    x, to = d.pick(exact=True), d.choose(1, 1, 2, 3, 4, 5, 6, 7, 7, 9, 10, 11, 12, 13)
    if x.dtype.kind == "f" and to not in (1, 9, 10, 11):
        # ONNX leaves a float that does not fit the integer undefined.
        need(x.always(lambda a: (a < 127) & (a > (-1 if to in (2, 4, 12, 13) else -128))))
    return d.add("Cast", x, to=to)


def reduction(d):
    x = d.pick(WIDE, range(1, 6))
    kind = d.choose(
        *("Sum", "Mean", "Max", "Min") * 3, "L1", "L2", "SumSquare", "LogSumExp", "Prod"
    )
    axes = d.axes(x.rank)
    if kind in ("Max", "Min", "LogSumExp"):
        # Whether ORT finds a NaN depends on where it lies.
        need(x.always(lambda a: a == a))
    if kind == "Prod":
        need(all(np.prod([x.sizes[axis] for axis in axes], axis=0) < 9) and x.always(is_modest))
    since, rounds = 13 if kind == "Sum" else 18, kind not in ("Max", "Min")
    return d.add_with_axes(f"Reduce{kind}", x, axes, since, keepdims=d.choose(0, 1), rounds=rounds)


def arg_extreme(d):
    x = d.pick(NUMBERS, range(1, 6), exact=True)
    last = {"select_last_index": 1} if d.chance(0.4) else {}
    op_type = d.choose("ArgMax", "ArgMin")
    return d.add(op_type, x, axis=d.axis(x.rank), keepdims=d.choose(0, 1), **last)


def scan(d):
    x = d.pick(WIDE, range(1, 6))
    flags = {name: d.choose(0, 1) for name in ("exclusive", "reverse")}
    return d.add("CumSum", x, d.constant(d.axis(x.rank), np.int64), rounds=True, **flags)


def softmax(d):
    x = d.pick(REAL, range(1, 6))
    need(x.always(is_modest))
    op_type = d.choose("Softmax", "Softmax", "LogSoftmax", "LpNormalization")
    # ORT's LogSoftmax of doubles makes numbers out of NaN.
    need(op_type != "LogSoftmax" or x.dtype == np.float32 or x.always(np.isfinite))
    need(op_type != "LpNormalization" or x.is_exact)
    return d.add(op_type, x, axis=d.choose(-1, d.axis(x.rank)), rounds=True)


def norm(d):
    x = d.pick(FLOAT, range(1, 6))
    axis = d.choose(-1, -1, d.axis(x.rank))
    scale, shift = (d.operand(x.sizes[axis:]) for _ in range(2))
    if d.chance(0.3):
        return d.add("RMSNormalization", x, scale, axis=axis, epsilon=0.01, rounds=True)
    given = [scale, shift] if d.chance(0.7) else [scale]
    return d.add("LayerNormalization", x, *given, axis=axis, epsilon=0.01, rounds=True)


def maybe_transposed(d, sizes, dtype=np.float32):
    """An operand of these sizes that may lie in memory in another order."""
    if len(sizes) < 2 or d.chance(0.6):
        return d.operand(sizes, dtype)
    order = d.random.sample(range(len(sizes)), len(sizes))
    stored = d.operand([sizes[axis] for axis in order], dtype)
    return d.add("Transpose", stored, perm=np.argsort(order).tolist())


def matmul(d):
    x = d.pick((*FLOAT * 9, np.float64, np.int64), range(1, 5))
    batch = d.broadcastable(x.sizes[:-2]) if d.chance(0.5) else []
    other = [d.size(most=70, dynamic=0.3)] * (bool(batch) or d.chance(0.9))
    if d.chance(0.75):
        right = maybe_transposed(d, [*batch, x.sizes[-1], *other], x.dtype)
        return d.add("MatMul", x, right, rounds=True)
    left = maybe_transposed(d, [*batch, *other, x.sizes[-min(x.rank, 2)]], x.dtype)
    return d.add("MatMul", left, x, rounds=True)


def gemm(d):
    x, width = d.pick(FLOAT, [2]), d.size(dynamic=0.2)
    flip_a, flip_b = d.choose(0, 0, 1), d.choose(0, 1)
    height, depth = x.sizes[:: 1 - 2 * flip_a]
    weight = d.operand([depth, width][:: 1 - 2 * flip_b])
    bias = [d.operand(d.broadcastable([height, width]))] * d.chance(0.7)
    scales = {"alpha": d.choose(1.0, 0.5), "beta": d.choose(1.0, -2.0)}
    return d.add("Gemm", x, weight, *bias, transA=flip_a, transB=flip_b, rounds=True, **scales)


def einsum(d):
    x = d.pick(FLOAT, range(1, 5))
    sizes = dict(zip("abcd", x.sizes, strict=False))
    left = "".join(sizes)
    sizes |= {label: d.size(most=9) for label in "xy"}
    right = d.random.sample(sorted(sizes), d.random.randint(1, 3))
    labels = sorted({*left, *right})
    result = d.random.sample(labels, d.random.randint(0, min(len(labels), 4)))
    other = d.operand([sizes[label] for label in right])
    equation = f"{left},{''.join(right)}->{''.join(result)}"
    return d.add("Einsum", x, other, equation=equation, rounds=True)


def transpose(d):
    x = d.pick(ANY, range(2, 6))
    return d.add("Transpose", x, perm=d.random.sample(range(x.rank), x.rank))


def squeeze(d):
    x = d.pick()
    ones = [axis for axis, size in enumerate(x.sizes) if size[0] == 1]
    if ones and d.chance(0.6):
        return d.add_with_axes("Squeeze", x, [d.choose(*ones)], 13)
    if d.chance(0.3):
        return d.add("Flatten", x, axis=d.random.randint(-x.rank, x.rank))
    return d.add_with_axes("Unsqueeze", x, [d.axis(x.rank + 1)], 13)


def concat(d):
    x = d.pick(ANY, range(1, 6))
    axis, parts = d.axis(x.rank), [x]
    for _ in range(d.choose(1, 1, 2)):
        sizes = x.sizes
        sizes[axis] = d.size(most=17)
        parts.append(x if d.chance(0.2) else maybe_transposed(d, sizes, x.dtype))
    return d.add("Concat", *d.random.sample(parts, len(parts)), axis=axis)


def split(d):
    x = d.pick(ANY, range(1, 6))
    axis, count = d.axis(x.rank), d.choose(2, 3)
    if is_static(size := x.sizes[axis]) and d.opset >= 13:
        cuts = sorted(d.random.randint(0, size[0]) for _ in range(count - 1))
        sizes = d.integers(*np.diff([0, *cuts, size[0]]))
        parts = d.add("Split", x, sizes, axis=axis, outputs=count)
    else:
        named = {"num_outputs": count} if d.opset >= 18 else {}
        parts = d.add("Split", x, axis=axis, outputs=count, **named)
    d.open += parts[1:]
    return parts[0]


def gather(d):
    x = d.pick(ANY, range(1, 5))
    axis, sizes = d.axis(x.rank), [d.size(most=17) for _ in range(d.choose(0, 1, 1, 2))]
    indices = d.indices(sizes, [x.sizes[axis]], d.choose(np.int64, np.int32))
    return d.add("Gather", x, indices, axis=axis)


def by_elements(d):
    x = d.pick(ANY, range(1, 5))
    axis = d.axis(x.rank)
    sizes = [np.minimum(size, 3) if d.chance(0.3) else size for size in x.sizes]
    sizes[axis] = d.size(most=9)
    indices = d.indices(sizes, [x.sizes[axis]])
    if d.chance(0.6):
        return d.add("GatherElements", x, indices, axis=axis)
    combine = {"reduction": d.choose("add", "mul")} if d.chance(0.5) else {}
    updates = d.operand(indices.sizes, x.dtype)
    return d.add("ScatterElements", x, indices, updates, axis=axis, **combine)


def by_tuples(d):
    x = d.pick(ANY, range(1, 5))
    scatters = d.chance(0.4)
    batch = 0 if scatters else d.random.randrange(x.rank)
    depth = d.random.randint(1, x.rank - batch)
    outer = [*x.sizes[:batch], *(d.size(most=7) for _ in range(d.choose(0, 1, 2)))]
    indices = d.indices([*outer, depth], x.sizes[batch : batch + depth])
    if not scatters:
        return d.add("GatherND", x, indices, **({"batch_dims": batch} if batch else {}))
    combine = {"reduction": d.choose("add", "mul")} if d.chance(0.5) else {}
    return d.add("ScatterND", x, indices, d.operand([*outer, *x.sizes[depth:]], x.dtype), **combine)


def trilu(d):
    diagonal = [d.operand([], np.int64)] * d.chance(0.7)
    return d.add("Trilu", d.pick(ANY, range(2, 6)), *diagonal, upper=d.choose(0, 1))


def one_hot(d):
    x = d.pick((np.int64,), range(4))
    depth = d.constant(d.choose(1, 5, 11), np.int64)
    return d.add("OneHot", x, depth, d.operand([2]), axis=d.axis(x.rank + 1))


def left_on_ort(d):
    x = d.pick(exact=True)
    match d.choose(EXCLUDED, EXCLUDED, "NonZero", "TopK", "Hardmax"):
        case "TopK" if x.rank and x.always(lambda a: a == a):
            return d.add("TopK", x, d.integers(1), axis=d.axis(x.rank), outputs=2)[0]
        case "Hardmax":
            return d.add("Hardmax", x)
        case "NonZero":
            return d.add("NonZero", x)
    return d.add(EXCLUDED, x)


STEPS = {
    **dict.fromkeys((steep_function, step_function, plain_function, division, power, logic), 1),
    **dict.fromkeys((bitwise, clip, arg_extreme, scan, einsum, trilu, one_hot), 1),
    **dict.fromkeys((comparison, where, cast, softmax, norm, gemm, split, by_elements), 2),
    **dict.fromkeys((by_tuples, squeeze, concat, gather, smooth_function, left_on_ort), 3),
    **dict.fromkeys((reduction, matmul, transpose), 5),
    arithmetic: 8,
}
