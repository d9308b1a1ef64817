"""Pools."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import numpy as np

from omep.compilers.embedded.builder import Builder, UnsupportedError, storing_cost
from omep.compilers.embedded.ir.arithmetic import cast, compute, constant, from_size
from omep.compilers.embedded.ir.expr import Const, loads
from omep.compilers.embedded.ir.tensor import Tensor, empty, position
from omep.compilers.embedded.ir.windows import Pool, Slide, Windows
from omep.compilers.embedded.ops.conv import sliding
from omep.compilers.embedded.ops.linalg.quantized import BYTES, Quantized
from omep.compilers.embedded.ops.math.reductions import mean
from omep.compilers.embedded.ops.registry import Operation, Reads, operator
from omep.compilers.embedded.selection.conv_costs import microseconds, ort_pool_cycles
from omep.compilers.embedded.selection.window_rows import padded_windows, taps_of
from omep.graph import symbolic as sym
from omep.graph.model import HALVES, DType
from omep.graph.symbolic import Size

#: A maximum of bytes is one expression, with a load for each tap.
_MOST_BYTE_TAPS = 25
_LEAST_BYTE_CHANNELS = 16


def _require_pixels(b: Builder, x: Tensor) -> None:
    for size in x.shape[1:]:
        b.require(sym.either(sym.less(0, size), sym.equal(x.shape[0], 0)), "an axis has size 0")


def _outputs(b: Builder, op: Operation, size: Size, slide: Slide, after: Size) -> Size:
    room = size + slide.pad + after - slide.span
    is_exact = sym.exact_quotient(room, slide.stride) is not None
    if op.attribute("ceil_mode", 0):
        # No window may start in the padding at the end.
        starts = sym.ceildiv(size + slide.pad, slide.stride)
        outputs = sym.minimum(sym.ceildiv(room + slide.stride, slide.stride), starts)
    elif is_exact or (sym.lowest(room - size) >= -1 and slide.pad != 0):
        # Convolution's formula, so that sizes compare equal. Here only an empty axis differs.
        outputs = sym.floordiv(room + slide.stride, slide.stride)
    else:
        outputs = sym.truncdiv(room, slide.stride) + 1
    b.require(sym.less(-1, outputs), "size {} is too small for the kernel", size)
    return sym.maximum(outputs, 0)


def _counts(slide: Slide, low: Size, high: Size) -> Tensor:
    """How many taps of each window lie in this range."""
    start = position((slide.outputs,), 0).map("mul", slide.stride).map("sub", from_size(slide.pad))
    below = []
    for bound in (low, high):
        room = compute("sub", from_size(bound + slide.dilation - 1), start.expr)
        taps = compute("quotient", compute("max", room, 0), slide.dilation)
        below.append(compute("min", taps, slide.taps))
    return Tensor(start.shape, cast(compute("sub", below[1], below[0]), DType.FLOAT32))


def _slides(b: Builder, op: Operation) -> tuple[list[Slide], list[Size]]:
    """For each spatial axis: its slide, and the padding after it."""
    x, rank = op[0], op[0].rank - 2
    if not op.attribute("kernel_shape"):
        raise UnsupportedError("kernel_shape is missing")
    pairs = sliding.slides(op, sliding.per_axis(op, "kernel_shape", rank, 1))
    if any(sym.lowest(pad) >= s.taps for s, after in pairs for pad in (s.pad, after)):
        raise UnsupportedError("the padding is as large as the kernel")
    if op.type == "AveragePool" and any(s.dilation > 1 and s.pad + a != 0 for s, a in pairs):
        raise UnsupportedError("a dilated window might hold nothing but padding")
    _require_pixels(b, x)
    slides = [
        replace(slide, outputs=_outputs(b, op, size, slide, after))
        for size, (slide, after) in zip(x.shape[2:], pairs, strict=True)
    ]
    return slides, [after for _, after in pairs]


def _with_order_of_bytes(x: Tensor) -> Quantized | None:
    """The bytes behind a tensor, if the largest of them gives the largest value."""
    whole = Quantized.behind(x)
    if whole is None or whole.zero.axes or not isinstance(whole.scale, Const):
        return None
    return whole if 0 < whole.scale.value < math.inf else None


def _suits_bytes(op: Operation, x: Tensor) -> bool:
    """Channels last, as between the layers of a quantized network."""
    return (
        x.rank in (3, 4)
        and x.innermost_axis() == 1
        and sym.lowest(x.shape[1]) >= _LEAST_BYTE_CHANNELS
        and math.prod(op.attribute("kernel_shape") or ()) <= _MOST_BYTE_TAPS
        and set(op.attribute("dilations") or [1]) == {1}
    )


def _max_of_bytes(b: Builder, op: Operation, x: Tensor) -> Tensor:
    windows = Windows(sliding.as_images(x), *sliding.both_slides(_slides(b, op)[0]))
    lowest = Tensor((), constant(x.dtype, int(np.iinfo(x.dtype.numpy).min)))
    taps = taps_of(padded_windows(b, windows, lowest))
    each = [
        taps.sliced(3, i, 1).sliced(4, j, 1).permuted([0, 1, 2, 5])
        for i in range(windows.y.taps)
        for j in range(windows.x.taps)
    ]
    largest = functools.reduce(lambda a, c: a.map("max", c.expr), each)
    return sliding.from_images(b.dense(largest), x.rank - 2)


@operator("MaxPool", "AveragePool", reads=Reads.MEMORY)
def lower_pool(b: Builder, op: Operation) -> Tensor:
    if op.type == "MaxPool" and op[0].dtype in BYTES:
        if _suits_bytes(op, op[0]):
            return _max_of_bytes(b, op, op[0])
        real = b.in_memory(Tensor(op[0].shape, cast(op[0].expr, DType.FLOAT32)))
        b.gain -= storing_cost(real)
        pooled = lower_pool(b, replace(op, inputs=(real,)))
        # A dilated window may hold nothing but padding.
        pooled = pooled.map("max", int(np.iinfo(op[0].dtype.numpy).min))
        return Tensor(pooled.shape, cast(pooled.expr, op[0].dtype))
    rank, x = sliding.spatial_rank(op), op[0]
    if (
        op.type == "MaxPool"
        and (whole := _with_order_of_bytes(x))
        and _suits_bytes(op, whole.values)
    ):
        return replace(whole, values=_max_of_bytes(b, op, whole.values)).real
    slides, afters = _slides(b, op)
    windows = Windows(sliding.as_images(x), *sliding.both_slides(slides))
    target = empty(x.dtype, (*windows.positions, x.shape[1]))
    step = Pool(target, windows, "max" if op.type == "MaxPool" else "add")
    result = sliding.from_images(sliding.emit_windows(b, step), rank)
    is_half = any(load.dtype in HALVES for load in loads(x.expr))
    b.gain += microseconds(ort_pool_cycles(b.target, windows, rank, is_half))
    if op.type == "MaxPool":
        return result

    if op.attribute("count_include_pad", 0) and op.opset < 19 and not op.attribute("ceil_mode", 0):
        # ORT's older kernel counts every tap, even of a window larger than the padded input.
        return result.map("div", windows.taps)
    divisor = from_size(1, x.dtype)
    for axis, slide, after in zip(range(2, x.rank), slides, afters, strict=True):
        low, high = (-slide.pad, after) if op.attribute("count_include_pad", 0) else (0, 0)
        counts = b.in_memory(_counts(slide, low, x.shape[axis] + high))
        divisor = compute("mul", sliding.along(counts, axis, result.shape).expr, divisor)
    return result.map("div", divisor)


@operator("GlobalAveragePool", "GlobalMaxPool", reads=Reads.MEMORY)
def lower_global_pool(b: Builder, op: Operation) -> Tensor:
    op.require_types(DType.FLOAT32)
    return global_pool(b, op[0], averages=op.type == "GlobalAveragePool")


def global_pool(b: Builder, x: Tensor, *, averages: bool) -> Tensor:
    axes = range(2, x.rank)
    if not axes:
        raise UnsupportedError("the input has no spatial axis")
    _require_pixels(b, x)
    if averages:
        return mean(b, x, axes)
    # As in ORT, it starts from the lowest finite value and passes over NaN.
    return b.reduce("max_number", x, axes).map("max", float(np.finfo(np.float32).min))
