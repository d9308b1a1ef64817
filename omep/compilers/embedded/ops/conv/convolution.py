"""Conv and ConvTranspose. Their results are channels-last in memory, whatever their inputs are."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import compute, constant
from omep.compilers.embedded.ir.tensor import Tensor, empty, position
from omep.compilers.embedded.ir.windows import Slide, Windows
from omep.compilers.embedded.ops.conv import planes, sliding
from omep.compilers.embedded.ops.conv.convolving import Filters, convolve, shapes_of, windows_over
from omep.compilers.embedded.ops.conv.im2col import (
    can_multiply_patches,
    gain_for_each_output,
    patches_and_filters,
)
from omep.compilers.embedded.ops.quantization.quantized import Quantized, quantized_matmul
from omep.compilers.embedded.ops.registry import Operation, Reads, operator
from omep.graph import symbolic as sym
from omep.graph.symbolic import Size

#: Each phase of a transposed convolution may become a call of its own.
_MOST_PHASES = 64


def _weights_shape(op: Operation) -> list[int]:
    shape = [size for size in op[1].shape if isinstance(size, int) and size > 0]
    if not len(shape) == op[1].rank == op[0].rank:
        raise UnsupportedError("the weights' shape is not static, or does not fit the input")
    if list(op.attribute("kernel_shape") or shape[2:]) != shape[2:]:
        raise UnsupportedError("kernel_shape does not fit the weights")
    groups = op.attribute("group", 1)
    if groups < 1 or shape[0] % groups:
        raise UnsupportedError("the weights do not divide into the groups")
    return shape


def _bias(op: Operation, count: int) -> Tensor | None:
    bias = op.optional(2)
    if bias is not None and bias.shape != (count,):
        raise UnsupportedError("there is not one bias for each filter")
    return bias


def conv_slides(b: Builder, op: Operation) -> list[Slide]:
    """Also checks that the input and the weights fit each other."""
    sliding.spatial_rank(op)
    groups, (_, channels, *kernel) = op.attribute("group", 1), _weights_shape(op)
    b.require_equal(op[0].shape[1], channels * groups, "the input's and the weights' channels")
    slides = []
    for size, (slide, after) in zip(op[0].shape[2:], sliding.slides(op, kernel), strict=True):
        room = size + slide.pad + after - slide.span
        b.require(sym.less(-1, room), "size {} is too small for the kernel", size, argument=True)
        outputs = sym.floordiv(room + slide.stride, slide.stride)
        slides.append(replace(slide, outputs=sym.maximum(outputs, 0)))
    return slides


@operator("Conv", reads=Reads.MEMORY)
def lower_conv(b: Builder, op: Operation) -> Tensor:
    slides, groups = conv_slides(b, op), op.attribute("group", 1)
    rank, (count, channels, *_) = len(slides), _weights_shape(op)
    inputs, weights = Quantized.behind(op[0]), Quantized.behind(op[1])
    if inputs and weights:
        outputs = op[0].shape[0] * count * sym.product(slide.outputs for slide in slides)
        b.gain += sym.hint(outputs) * gain_for_each_output(b.target, inputs, weights)
    if inputs and weights and can_multiply_patches(inputs, weights, groups):
        result = quantized_matmul(b, *patches_and_filters(b, inputs, weights, slides))
        if (bias := _bias(op, count)) is not None:
            result = result.map("add", b.in_memory(bias).broadcast_to(result.shape).expr)
        return sliding.from_images(result, rank)
    windows = windows_over(b, op[0], channels * groups, slides)
    shape = (groups, count // groups, channels, windows.y.taps, windows.x.taps)
    filters = Filters(b.reshape(op[1], shape), _bias(op, count))
    if count == groups and channels == 1 and planes.suits(windows):
        result = planes.combine(b, windows, "add", filters.weights.arranged([0, 3, 4]))
        if filters.bias is not None:
            result = result.map("add", filters.bias.broadcast_to(result.shape).expr)
    else:
        result = convolve(b, windows, filters)
    sliding.charge(b, -_cycles_on_ort(b, windows.for_gains(), filters, rank))
    return sliding.from_images(result, rank)


def _cycles_on_ort(b: Builder, windows: Windows, filters: Filters, rank: int) -> float:
    (groups, columns, channels), lanes = filters.counts, b.target.lanes
    pixels, shapes = sym.hint(windows.pixels), shapes_of(b, windows, filters)
    has_blocked_kernel = rank == 2 and shapes.has_constant_weights
    if has_blocked_kernel and columns == channels == 1 and groups >= lanes:
        return pixels * groups * (windows.taps * 0.8 + 4) / lanes
    if (
        has_blocked_kernel
        and columns > 1
        and (groups == 1 or columns % lanes == channels % lanes == 0)
    ):
        share = windows.y.share_inside() * windows.x.share_inside()
        return groups * sym.hint(shapes.products(pixels, windows.taps, share))
    # It copies each window, and multiplies matrices.
    depth = windows.taps * channels
    row = depth * (0.4 * (windows.taps > 1) + columns / lanes * 0.55) + columns * 0.3
    return groups * max(pixels * row, sym.hint(shapes.products(0, windows.taps)))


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
    channels, columns, *kernel = _weights_shape(op)
    b.require_equal(
        op[0].shape[1], channels, "the input's and the weights' channels", argument=True
    )
    y, x = _spreads(b, op, kernel)
    images = windows_over(b, op[0], channels, []).images
    weights = b.reshape(op[1], (groups, channels // groups, columns, y.taps, x.taps)).swapped(1, 2)
    filters = Filters(weights, _bias(op, groups * columns))
    if groups == 1 and all(s.dilation == 1 and s.taps % s.stride == 0 for s in (y, x)):
        result = _all_phases_at_once(b, images, filters, y, x)
    else:
        result = _phase_by_phase(b, images, filters, y, x)
    # ORT multiplies matrices, and then adds each product to its place one by one.
    products = sym.hint(sym.product(images.shape[:3])) * groups * columns * y.taps * x.taps
    sliding.charge(b, -products * (channels / groups / b.target.lanes * 0.53 + 0.8))
    return sliding.from_images(result, rank)


def _all_phases_at_once(
    b: Builder, images: Tensor, filters: Filters, y: _Spread, x: _Spread
) -> Tensor:
    """One convolution, with columns for each phase."""
    _, columns, channels = filters.counts
    slides = []
    for s in (y, x):
        taps, outputs = s.taps // s.stride, sym.ceildiv(s.outputs + s.pad % s.stride, s.stride)
        slides.append(Slide(outputs, taps, pad=taps - 1 - s.pad // s.stride))
    high, wide = slides[0].taps, slides[1].taps
    weights = filters.weights.regrouped((columns, channels, high, y.stride, wide, x.stride))
    weights = weights.sliced(2, high - 1, high, -1).sliced(4, wide - 1, wide, -1)
    count = y.stride * x.stride * columns
    weights = b.reshape(weights.arranged([3, 5, 0, 1, 2, 4]), (1, count, channels, high, wide))
    bias = filters.bias and b.reshape(
        filters.bias.broadcast_to((y.stride * x.stride, columns)), (count,)
    )
    phases = convolve(b, Windows(images, *slides), Filters(weights, bias))

    # A row of one phase along y holds a row of the result.
    batch, height, width, _ = phases.shape
    phases = phases.regrouped((batch, height, width, y.stride, x.stride, columns))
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
    corner = phases.arranged([0, None, None, 5])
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


def _phase_by_phase(b: Builder, images: Tensor, filters: Filters, y: _Spread, x: _Spread) -> Tensor:
    if y.stride * x.stride > _MOST_PHASES:
        raise UnsupportedError("the strides are too large for this kernel")
    groups, columns, _ = filters.counts
    result = empty(images.dtype, (images.shape[0], y.outputs, x.outputs, groups * columns))
    for phases in itertools.product(range(y.stride), range(x.stride)):
        part, weights, slides = result, filters.weights, []
        for axis, s, phase in zip((1, 2), (y, x), phases, strict=True):
            slide, taps = _phase(s, phase)
            part = part.sliced(axis, phase, slide.outputs, s.stride)
            weights = weights.sliced(axis + 2, taps.start, len(taps), taps.step)
            slides.append(slide)
        if 0 in weights.shape or 0 in part.shape:
            value = filters.bias or Tensor((), constant(images.dtype, 0))
        else:
            value = convolve(b, Windows(images, *slides), replace(filters, weights=weights))
        b.store(part, value.broadcast_to(part.shape))
    return result
