"""Pad."""

from __future__ import annotations

import itertools

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import constant
from omep.compilers.embedded.ir.tensor import Tensor, empty
from omep.compilers.embedded.ops.registry import Operation, Reads, normal_axes, operator
from omep.graph import symbolic as sym
from omep.graph.model import HALVES
from omep.graph.symbolic import Size

#: Each padded axis triples the loops of a mode that repeats the input.
_MOST_REPEATED_AXES = 3


def _widths(b: Builder, op: Operation) -> list[tuple[Size, Size]]:
    rank = op[0].rank
    pads: list[Size] = list(op.attribute("pads", ())) if op.opset < 11 else b.sizes(op[1])
    axes = normal_axes(op.integers(b, "axes", 3) or range(rank), rank)
    if len(pads) != 2 * len(axes):
        raise UnsupportedError("there are not two pads for each axis")
    for pad in pads:
        b.require(sym.less(sym.maximum(pad, -pad), 2**60), "a pad has size {}", pad)
    given = {axis: (pads[i], pads[len(axes) + i]) for i, axis in enumerate(axes)}
    return [given.get(axis, (0, 0)) for axis in range(rank)]


@operator("Pad", reads=Reads.MEMORY, accepts=HALVES)
def lower_pad(b: Builder, op: Operation) -> Tensor:
    x, mode = op[0], op.attribute("mode", "constant")
    order, widths = x.memory_order(), _widths(b, op)
    shape = b.require_shape([size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)])
    # Negative pads cut the input down first.
    for axis, (before, after) in enumerate(widths):
        skipped = sym.minimum(sym.maximum(-before, 0), x.shape[axis])
        kept = sym.maximum(x.shape[axis] - skipped + sym.minimum(after, 0), 0)
        x = x.sliced(axis, skipped, kept)
        before = sym.maximum(before, 0)
        if sym.lowest(after) < 0:
            before = sym.minimum(before, shape[axis])
        widths[axis] = before, shape[axis] - kept - before
    if all(pair == (0, 0) for pair in widths):
        return x
    if mode != "constant":
        return _repeated(b, x, widths, mode, order)
    value = Tensor((), constant(x.dtype, op.attribute("value", 0)))
    if (given := op.optional(2)) is not None:
        if given.count != 1:
            raise UnsupportedError("the value is not a scalar")
        value = given.permuted([])
    result = b.padded(x, widths, value, order)
    if value.elements() == [constant(x.dtype, 0)]:
        b.unpadded[result] = x, widths
    return result


def _repeated(
    b: Builder, x: Tensor, widths: list[tuple[Size, Size]], mode: str, order: list[int]
) -> Tensor:
    """Each border and corner is a view of the input."""
    axes = [axis for axis, pair in enumerate(widths) if pair != (0, 0)]
    if mode not in ("edge", "reflect", "wrap") or len(axes) > _MOST_REPEATED_AXES:
        raise UnsupportedError("the mode is unknown, or too many axes are padded")
    x = b.in_memory(x)
    result = empty(x.dtype, [n + sum(pair) for n, pair in zip(x.shape, widths, strict=True)], order)
    is_empty, pieces = sym.equal(result.count, 0), []
    for axis in axes:
        size, (before, after) = x.shape[axis], widths[axis]
        widest = sym.maximum(before, after)
        b.require(sym.either(sym.less(0, size), sym.equal(widest, 0)), "an empty axis is padded")
        if mode == "wrap" and sym.less(size, widest) != 0:
            raise UnsupportedError("a pad may wrap more than once")
        if mode == "reflect":
            fits = sym.either(sym.less(widest, sym.maximum(size, 1)), is_empty)
            b.require(fits, "a pad of {} cannot reflect {} values", widest, size, argument=True)
        # Where each border starts in the input, and its step.
        first, last, step = {
            "edge": (0, size - 1, 0),
            "reflect": (before, size - 2, -1),
            "wrap": (size - before, 0, 1),
        }[mode]
        parts = (0, before, first, step), (before, size, 0, 1), (before + size, after, last, step)
        pieces.append([(axis, *part) for part in parts if part[1] != 0])
    for piece in itertools.product(*pieces):
        target, source = result, x
        for axis, place, count, start, step in piece:
            target, source = (
                target.sliced(axis, place, count),
                source.sliced(axis, start, count, step),
            )
        b.store(target, source)
    return result
