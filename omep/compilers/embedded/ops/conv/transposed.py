"""ConvTranspose, as plain convolutions."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from omep.compilers.embedded.builder import Builder, UnsupportedError, storing_cost
from omep.compilers.embedded.ir.arithmetic import compute, constant
from omep.compilers.embedded.ir.tensor import Tensor, empty, position
from omep.compilers.embedded.ir.windows import Slide, Windows
from omep.compilers.embedded.ops.conv import sliding
from omep.compilers.embedded.ops.conv.convolution import (
    bias_of,
    conv_step,
    weights_shape,
    windows_over,
)
from omep.compilers.embedded.ops.registry import Operation, Reads, operator
from omep.compilers.embedded.selection.conv_costs import (
    microseconds,
    ort_conv_transpose_cycles,
    scattering_cycles,
)
from omep.graph import symbolic as sym
from omep.graph.symbolic import Size

#: Each phase may become a call of its own.
_MOST_PHASES = 64


@dataclass(frozen=True)
class _Spread:
    """Along one axis, tap t of input i adds to output ``i * stride + t * dilation - pad``."""

    outputs: Size = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0


def _spreads(b: Builder, op: Operation, kernel: list[int]) -> list[_Spread]:
    rank, mode = len(kernel), sliding.auto_pad(op)
    strides, dilations = (sliding.per_axis(op, name, rank, 1) for name in ("strides", "dilations"))
    pads = sliding.per_axis(op, "pads", 2 * rank, 0)
    extras = sliding.per_axis(op, "output_padding", rank, 0)
    given = list(op.attribute("output_shape", ()))
    if len(given) not in (0, rank) or any(e >= s for e, s in zip(extras, strides, strict=True)):
        raise UnsupportedError("output_shape or output_padding is unusual")
    spreads = []
    for axis, size in enumerate(op[0].shape[2:]):
        whole = (size - 1) * strides[axis] + (kernel[axis] - 1) * dilations[axis] + 1 + extras[axis]
        cut: Size = pads[axis] + pads[rank + axis]
        if given or mode.startswith("SAME"):
            cut = whole - (given[axis] if given else size * strides[axis])
            if not isinstance(cut, int) or cut < 0:
                raise UnsupportedError("the padding that the output's size implies is not constant")
            pads[axis] = (cut + (mode != "SAME_UPPER")) // 2
        b.require(sym.less(0, whole - cut), "size {} leaves no output", size, argument=True)
        outputs = sym.maximum(whole - cut, 0)
        spreads.append(_Spread(outputs, kernel[axis], strides[axis], dilations[axis], pads[axis]))
    return [_Spread()] * (2 - rank) + spreads


@operator("ConvTranspose", reads=Reads.MEMORY)
def lower_conv_transpose(b: Builder, op: Operation) -> Tensor:
    """Outputs that lie a stride apart are a phase, and each phase is a plain convolution."""
    rank, groups = sliding.spatial_rank(op), op.attribute("group", 1)
    channels, columns, *kernel = weights_shape(op)
    b.require_equal(
        op[0].shape[1], channels, "the input's and the weights' channels", argument=True
    )
    y, x = _spreads(b, op, kernel)
    images = windows_over(b, op[0], channels, []).images
    weights = b.reshape(op[1], (groups, channels // groups, columns, y.taps, x.taps)).swapped(1, 2)
    bias = bias_of(op, groups * columns)
    if groups == 1 and all(s.dilation == 1 and s.taps % s.stride == 0 for s in (y, x)):
        result = _all_phases_at_once(b, images, weights, bias, y, x)
    else:
        result = _phase_by_phase(b, images, weights, bias, y, x)
        # Each phase is copied to its place.
        b.gain -= storing_cost(result)
    terms = sym.product(images.shape[:3]) * groups * columns * y.taps * x.taps
    b.gain += microseconds(ort_conv_transpose_cycles(b.target, terms, channels // groups))
    b.gain -= microseconds(scattering_cycles(b.target, result))
    return sliding.from_images(result, rank)


def _all_phases_at_once(
    b: Builder, images: Tensor, weights: Tensor, bias: Tensor | None, y: _Spread, x: _Spread
) -> Tensor:
    """One convolution, with columns for each phase."""
    _, columns, channels, *_ = weights.shape
    slides = []
    for s in (y, x):
        taps, outputs = s.taps // s.stride, sym.ceildiv(s.outputs + s.pad % s.stride, s.stride)
        slides.append(Slide(outputs, taps, pad=taps - 1 - s.pad // s.stride))
    high, wide = slides[0].taps, slides[1].taps
    weights = weights.regrouped((columns, channels, high, y.stride, wide, x.stride))
    weights = weights.sliced(2, high - 1, high, -1).sliced(4, wide - 1, wide, -1)
    count = y.stride * x.stride * columns
    weights = b.reshape(weights.permuted([3, 5, 0, 1, 2, 4]), (1, count, channels, high, wide))
    bias = bias and b.reshape(bias.broadcast_to((y.stride * x.stride, columns)), (count,))
    step = conv_step(Windows(images, *slides), weights, bias)
    if y.stride == x.stride == 1:
        return sliding.emit_windows(b, step)
    sliding.emit_layer(b, step)

    # A row of one phase along y holds a row of the result.
    batch, height, width, _ = step.target.shape
    phases = step.target.regrouped((batch, height, width, y.stride, x.stride, columns))
    if y.stride == 1:
        rows = phases.regrouped((batch, height, width * x.stride, columns))
        return rows.sliced(2, x.pad % x.stride, x.outputs)
    offsets = []
    for axis, s in ((1, y), (2, x)):
        index = position((s.outputs,), 0).map("add", s.pad % s.stride)
        pixel = index.map("quotient", s.stride)
        phase = index.map("sub", compute("mul", pixel.expr, s.stride))
        steps = sliding.offsets(phase, phases, axis + 2).expr
        offsets.append(sliding.offsets(pixel, phases, axis).map("add", steps))
    corner = phases.permuted([0, None, None, 5])
    return sliding.looked_up(b, corner, dict(zip((1, 2), offsets, strict=True)))


def _phase(s: _Spread, phase: int) -> tuple[Slide, range]:
    """Its convolution, and the taps of the weights that this takes, in its order."""
    step = s.stride // math.gcd(s.stride, s.dilation)
    reaching = (
        t for t in reversed(range(s.taps)) if (phase + s.pad - t * s.dilation) % s.stride == 0
    )
    taps = range(next(reaching, -1), -1, -step)
    outputs = sym.maximum(sym.ceildiv(s.outputs - phase, s.stride), 0)
    pad = (taps.start * s.dilation - phase - s.pad) // s.stride
    return Slide(outputs, len(taps), dilation=step * s.dilation // s.stride, pad=pad), taps


def _phase_by_phase(
    b: Builder, images: Tensor, weights: Tensor, bias: Tensor | None, y: _Spread, x: _Spread
) -> Tensor:
    if y.stride * x.stride > _MOST_PHASES:
        raise UnsupportedError("the strides are too large for this kernel")
    groups, columns, *_ = weights.shape
    result = empty(images.dtype, (images.shape[0], y.outputs, x.outputs, groups * columns))
    for phases in itertools.product(range(y.stride), range(x.stride)):
        part, taken, slides = result, weights, []
        for axis, s, phase in zip((1, 2), (y, x), phases, strict=True):
            slide, taps = _phase(s, phase)
            part = part.sliced(axis, phase, slide.outputs, s.stride)
            taken = taken.sliced(axis + 2, taps.start, len(taps), taps.step)
            slides.append(slide)
        if 0 in taken.shape or 0 in part.shape:
            value = bias or Tensor((), constant(images.dtype, 0))
        else:
            value = sliding.emit_windows(b, conv_step(Windows(images, *slides), taken, bias))
        b.store(part, value.broadcast_to(part.shape))
    return result
