"""Windows over images with too few channels to fill a vector: the lanes run along a row instead."""

from __future__ import annotations

import functools

from omep.compilers.embedded.builder import Builder
from omep.compilers.embedded.ir.arithmetic import compute, constant, reduction_identity
from omep.compilers.embedded.ir.tensor import Shape, Tensor
from omep.compilers.embedded.ir.windows import Windows
from omep.compilers.embedded.ops.conv import sliding
from omep.graph import symbolic as sym

_MOST_CHANNELS = 4
#: The taps of a row are written out one by one.
_WIDEST = 15


def suits(windows: Windows) -> bool:
    images = windows.images
    is_planar = images.shape[3] == 1 or images.innermost_axis() != 3
    return (
        is_planar and sym.highest(images.shape[3]) <= _MOST_CHANNELS and windows.x.taps <= _WIDEST
    )


def combine(b: Builder, windows: Windows, op: str, weights: Tensor | None = None) -> Tensor:
    """Each window's add or max, in the images' order of axes and with a plane for each channel.

    The weights have the shape (channels, height, width).
    """
    images, y, x = windows.images, windows.y, windows.x
    fill = constant(images.dtype, 0) if op == "add" else reduction_identity(op, images.dtype)
    widths = [(0, 0), y.padding(images.shape[1]), x.padding(images.shape[2]), (0, 0)]
    images = b.padded(images, widths, Tensor((), fill), [0, 3, 1, 2])
    shape = (*windows.positions, images.shape[3], y.taps)

    def strides(old: Shape) -> Shape:
        return old[0], old[1] * y.stride, old[2] * x.stride, old[3], old[1] * y.dilation

    terms = []
    for tap in range(x.taps):
        start = 0, sym.maximum(-y.pad, 0), sym.maximum(-x.pad, 0) + tap * x.dilation, 0
        term = images.restrided(shape, strides, start)
        if weights is not None:
            column = b.in_memory(weights).sliced(2, tap, 1).arranged([None, None, None, 0, 1])
            term = term.map("mul", column.expr)
        terms.append(sliding.without_nan(term).expr if op == "max" else term.expr)
    rows = Tensor(shape, functools.reduce(functools.partial(compute, op), terms))
    result = (rows.reduced(op, 4) if y.taps > 1 else rows).arranged(range(4))
    per_tap = 1.5 / b.target.lanes if x.stride == 1 else 0.7
    results = sym.hint(windows.for_gains().pixels * images.shape[3])
    sliding.charge(b, results * (windows.taps * per_tap + 0.5))
    return b.dense(result, [0, 3, 1, 2])
