"""Operators that cut tensors up and join them."""

from __future__ import annotations

from collections import Counter

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.tensor import Tensor, empty, replaced
from omep.compilers.embedded.ops.registry import Operation, Reads, normal_axes, operator
from omep.graph import symbolic as sym
from omep.graph.model import HALVES
from omep.graph.symbolic import Size

#: ORT reads these ends as "as far as it goes", in either direction.
_OPEN_ENDS = (2**31 - 1, 2**63 - 1)
#: The longest polynomial that a running total of sizes grows to.
_MOST_TERMS = 16


def _running_totals(sizes: list[Size]) -> list[Size]:
    """From 0 to the sum of all, in time and text that are linear in their number."""
    totals: list[Size] = [0]
    for size in sizes:
        total = totals[-1] + size
        # A bound that no size reaches makes one atom of the polynomial.
        is_long = len(sym.terms_of(total)) > _MOST_TERMS
        totals.append(sym.minimum(total, 2**62) if is_long else total)
    return totals


def _clamped(index: Size, size: Size, low: Size, high: Size) -> Size:
    if isinstance(index, int) and abs(index) >= 2**62:
        return sym.maximum(high, low) if index > 0 else low
    from_front = sym.select(sym.less(index, 0), index + size, index)
    return sym.maximum(sym.minimum(from_front, high), low)


def slice_axis(x: Tensor, axis: int, start: Size, end: Size, step: int) -> Tensor:
    size = x.shape[axis]
    is_open = sym.either(*(sym.equal(end, open_end) for open_end in _OPEN_ENDS))
    if step > 0:
        start = _clamped(start, size, 0, size)
        # A size that arrives at run time is clamped to the same effect.
        span = (size if is_open == 1 else _clamped(end, size, 0, size)) - start
    else:
        start = _clamped(start, size, 0, size - 1)
        span = sym.minimum(start - sym.select(is_open, -1, _clamped(end, size, -1, size - 1)), size)
    stride = min(abs(step), 2**60)
    return x.sliced(
        axis, start, sym.ceildiv(sym.maximum(span, 0), stride), stride if step > 0 else -stride
    )


@operator("Slice", reads=Reads.MEMORY, accepts=HALVES)
def lower_slice(b: Builder, op: Operation) -> Tensor:
    x = op[0]
    starts, ends = (
        list(op.attribute(name)) if op.opset < 10 else b.sizes(op[position])
        for position, name in ((1, "starts"), (2, "ends"))
    )
    axes = normal_axes(op.integers(b, "axes", 3) or range(len(starts)), x.rank)
    steps = op.integers(b, "steps", 4) or [1] * len(starts)
    if 0 in steps or not len(starts) == len(ends) == len(axes) == len(steps):
        raise UnsupportedError("starts, ends, axes and steps do not fit each other")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = slice_axis(x, axis, start, end, step)
    return x


@operator("Split", reads=Reads.MEMORY, accepts=HALVES)
def lower_split(b: Builder, op: Operation) -> list[Tensor]:
    x, parts = b.in_memory(op[0]), len(op.node.outputs)
    axis = op.axis(x.rank, 0)
    whole = x.shape[axis]
    sizes: list[Size] = list(op.attribute("split", ()))
    if op.optional(1) is not None:
        sizes = b.sizes(op[1])
    elif not sizes and op.attribute("num_outputs") is not None:
        part = sym.ceildiv(whole, parts)
        sizes = [part] * (parts - 1) + [whole - part * (parts - 1)]
    elif not sizes:
        sizes = [sym.floordiv(whole, parts)] * parts
    if len(sizes) != parts:
        raise UnsupportedError("there is not one size for each output")
    is_given = op.optional(1) is not None or bool(op.attribute("split"))
    for size in sizes:
        b.require(1 - sym.less(size, 0), "a part has size {}", size)
    *starts, total = _running_totals(sizes)
    for start, size in zip(starts, sizes, strict=True):
        fits = 1 - sym.less(whole - start, size)
        b.require(fits, "a part of size {} is too large", size, argument=is_given)
    b.require_equal(total, whole, "the parts' total and the size")
    return [x.sliced(axis, at, sym.maximum(n, 0)) for at, n in zip(starts, sizes, strict=True)]


@operator("Concat", reads=Reads.MEMORY, accepts=HALVES)
def lower_concat(b: Builder, op: Operation) -> Tensor:
    return concatenate(b, op.present, op.attribute("axis", 0), row_major=op.is_output)


def concatenate(b: Builder, inputs: list[Tensor], axis: int, *, row_major: bool = False) -> Tensor:
    # ORT passes over an empty input, whatever its shape.
    parts = [x for x in inputs if 0 not in x.shape] or inputs
    first = parts[0]
    (axis,) = normal_axes([axis], first.rank)
    if any(x.rank != first.rank for x in parts):
        raise UnsupportedError("the inputs' ranks differ")
    if len(parts) == 1:
        return first
    *starts, total = _running_totals([x.shape[axis] for x in parts])
    shape = list(replaced(first.shape, axis, total))
    for x in parts:
        for other in set(range(x.rank)) - {axis}:
            shape[other] = b.require_equal(shape[other], x.shape[other], "sizes on another axis")
    result = empty(first.dtype, shape, None if row_major else _commonest_order(parts, axis))
    for start, x in zip(starts, parts, strict=True):
        part = result.sliced(axis, start, x.shape[axis])
        b.store_turned(part, x.restrided(part.shape, lambda strides: strides))
    return result


def _commonest_order(parts: list[Tensor], axis: int) -> tuple[int, ...]:
    """The order of axes in which most elements lie already.

    Unknown lengths count alike, and a tie between them goes to ONNX's own order.
    """
    lengths = (x.shape[axis] for x in parts)
    typical = max((sym.hint(n) for n in lengths if not isinstance(n, int)), default=0)
    widest = max(len(x.expr.axes) for x in parts)
    elements: Counter[tuple[int, ...]] = Counter()
    for x in parts:
        if len(x.expr.axes) == widest:
            length, order = x.shape[axis], x.memory_order()
            guess = typical + (order == sorted(order))
            elements[tuple(order)] += length if isinstance(length, int) else guess
    return elements.most_common(1)[0][0]


@operator("Tile", reads=Reads.MEMORY, accepts=HALVES)
def lower_tile(b: Builder, op: Operation) -> Tensor:
    x, repeats = op[0], b.sizes(op[1])
    if len(repeats) != x.rank:
        raise UnsupportedError("there is not one count for each axis")
    pairs = b.require_shape([size for pair in zip(repeats, x.shape, strict=True) for size in pair])
    # From the inside out, so that the later copies are of long runs.
    for axis in reversed(range(x.rank)):
        if (count := pairs[2 * axis]) != 1:
            x = b.in_memory(x).permuted([*range(axis), None, *range(axis, x.rank)])
            shape = (*x.shape[:axis], count * x.shape[axis + 1], *x.shape[axis + 2 :])
            x = b.reshape(x.broadcast_to(replaced(x.shape, axis, count)), shape)
    return x
