"""Steps whose shapes the graph computes for itself, as exported models do."""

import itertools

import numpy as np

from tools.random_graphs.draft import ANY, BAD, is_static, need
from tools.random_graphs.operators import EXCLUDED

_FAR = (2**31 - 1, 2**63 - 1, -(2**63), -(2**31), 1000, -1000)


def size_of(d, x, axis):
    """As a vector of one element."""
    axis %= x.rank
    if d.opset >= 15 and d.chance(0.3):
        return d.add("Shape", x, start=axis, end=axis + 1)
    shape = d.add("Shape", x)
    if d.chance(0.08):
        shape = d.add(EXCLUDED, d.add("Mul", shape, d.integers(-1)))
    if d.chance(0.3):
        return d.add("Slice", shape, d.integers(axis), d.integers(axis + 1))
    return d.add_with_axes("Unsqueeze", d.add("Gather", shape, d.constant(axis, np.int64)), [0], 13)


def fed(d, size, bad):
    """A size that arrives as data, and in the bad feed may be one of these."""

    def contents(shape, feed):
        return [d.choose(size[feed], *bad) if feed == BAD else size[feed]]

    return d.operand([1], np.int64, constant=0, contents=contents)


def some_number(d, x):
    """Arithmetic on the sizes of a tensor."""
    number = size_of(d, x, d.axis(x.rank))
    for _ in range(d.choose(0, 1, 1, 2)):
        op_type = d.choose("Add", "Sub", "Sub", "Mul", "Div", "Mod", "Min", "Max")
        other = d.integers(d.choose(1, 2, 3, -1, -2))
        other = size_of(d, x, d.axis(x.rank)) if d.chance(0.3) else other
        number = d.add(op_type, *d.random.sample([number, other], 2))
    return number


def vector(d, parts):
    """Of numbers and of vectors of one element."""
    if all(isinstance(part, int) for part in parts):
        return d.integers(*parts)
    return d.add("Concat", *(d.integers(p) if isinstance(p, int) else p for p in parts), axis=0)


def _spelled(d, x, axis):
    size = x.sizes[axis]
    if is_static(size) and d.chance(0.7):
        return int(size[0])
    return fed(d, size, (0, -1, -2, 7, 2**62)) if d.chance(0.15) else size_of(d, x, axis)


def reshape(d):
    x = d.pick(ANY, range(1, 6))
    cuts = sorted(d.random.sample(range(1, x.rank), d.random.randint(0, x.rank - 1)))
    parts = []
    for first, end in itertools.pairwise([0, *cuts, x.rank]):
        size = np.prod(x.sizes[first:end], axis=0)
        factors = [factor for factor in (2, 3, 4, 8) if not any(size % factor)]
        part = _spelled(d, x, first)
        for axis in range(first + 1, end):
            part = d.add("Mul", vector(d, [part]), vector(d, [_spelled(d, x, axis)]))
        if factors and d.chance(0.5):
            factor = d.choose(*factors)
            parts += d.random.sample(
                [d.add("Div", vector(d, [part]), d.integers(factor)), factor], 2
            )
        else:
            parts.append(0 if len(parts) == first == end - 1 and d.chance(0.2) else part)
    if d.chance(0.15):
        d.random.shuffle(parts)
    if d.chance(0.4):
        parts[d.random.randrange(len(parts))] = -1
    if d.chance(0.15):
        parts.append(1)
    literal = {"allowzero": 1} if d.opset >= 14 and d.chance(0.3) else {}
    return d.add("Reshape", x, vector(d, parts), **literal)


def slice_(d):
    x = d.pick(ANY, range(1, 6))
    axes = d.axes(x.rank)[:2]

    def bound(usual):
        match d.choose("usual", "usual", "small", "far", "computed", "computed", "fed"):
            case "small":
                return d.random.randint(-6, 6)
            case "far":
                return d.choose(*_FAR)
            case "computed":
                return some_number(d, x)
            case "fed":
                return fed(d, d.size(most=9) - 2, _FAR)
        return usual

    steps = [d.choose(1, 1, 1, 1, 2, 3, -1, -2) for _ in axes]
    starts = vector(d, [bound(d.choose(0, 1) if step > 0 else -1) for step in steps])
    ends = vector(d, [bound(_FAR[1] if step > 0 else _FAR[2]) for step in steps])
    result = d.add("Slice", x, starts, ends, d.integers(*axes), d.integers(*steps))
    need(result.arrays[0].size or d.chance(0.1))
    return result


def expand(d):
    x, other = d.pick(ANY, range(5)), d.pick(ANY, range(1, 6))

    def new_size():
        return d.choose(
            lambda: d.choose(1, 2, 5),
            lambda: size_of(d, other, d.axis(other.rank)),
            lambda: fed(d, d.size(most=9), (-1, 0)),
        )()

    parts = [new_size()] * d.chance(0.6)
    for axis, size in enumerate(x.sizes):
        parts.append(new_size() if size[0] == 1 else d.choose(1, _spelled(d, x, axis)))
    need(parts and np.prod([np.max(size) for size in x.sizes]) < 3000)
    need(all(isinstance(part, int) or part.always(lambda a: a < 200) for part in parts))
    return d.add("Expand", x, vector(d, parts))


def tile(d):
    x = d.pick(ANY, range(1, 4))
    counts = [d.choose(1, 1, 2, fed(d, d.size(most=3), (-1,))) for _ in range(x.rank)]
    return d.add("Tile", x, vector(d, counts))


def filled(d):
    x = d.pick(ANY, range(1, 6))
    shape = d.add("Shape", x) if d.chance(0.6) else vector(d, [some_number(d, x), 3])
    need(shape.always(lambda a: a < 5000))
    value = np.array([d.choose(0, 1, 2)], d.choose(np.float32, np.int64, np.bool_))
    return d.add("ConstantOfShape", shape, value=value)


def range_(d):
    x = d.pick(ANY, range(1, 6))
    limit = d.add_with_axes("Squeeze", some_number(d, x), [0], 13)
    ends = [d.constant(d.choose(0, 0, 1, -3), np.int64), limit]
    step = d.choose(1, 1, 2, -1, -3)
    operands = [*ends[:: np.sign(step)], d.constant(step, np.int64)]
    if d.chance(0.3):
        to = d.choose(1, 6)
        operands = [d.add("Cast", operand, to=to) for operand in operands]
    return d.add("Range", *operands)


def size_as_data(d):
    x = d.pick(ANY, range(1, 6))
    return d.choose(
        lambda: d.add("Shape", x), lambda: d.add("Size", x), lambda: some_number(d, x)
    )()


STEPS = {reshape: 8, slice_: 6, expand: 3, tile: 1, filled: 1, range_: 1, size_as_data: 2}
