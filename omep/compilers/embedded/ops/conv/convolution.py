"""Conv, and what the other convolution operators share with it."""

from __future__ import annotations

import math
from dataclasses import replace

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import cast, compute
from omep.compilers.embedded.ir.expr import Compute
from omep.compilers.embedded.ir.tensor import Tensor, empty
from omep.compilers.embedded.ir.windows import Conv, Slide, Windows
from omep.compilers.embedded.ops.conv import sliding
from omep.compilers.embedded.ops.linalg.quantized import Quantized
from omep.compilers.embedded.ops.registry import Operation, Reads, operator
from omep.compilers.embedded.selection.conv_costs import microseconds, ort_conv_cycles, qlinear_gain
from omep.graph import symbolic as sym
from omep.graph.model import DType

#: The integer kernel unrolls its window.
_MOST_DEPTHWISE_TAPS = 128


def weights_shape(op: Operation) -> list[int]:
    shape = [size for size in op[1].shape if isinstance(size, int) and size > 0]
    if not len(shape) == op[1].rank == op[0].rank:
        raise UnsupportedError("the weights' shape is not static, or does not fit the input")
    if list(op.attribute("kernel_shape") or shape[2:]) != shape[2:]:
        raise UnsupportedError("kernel_shape does not fit the weights")
    groups = op.attribute("group", 1)
    if groups < 1 or shape[0] % groups:
        raise UnsupportedError("the weights do not divide into the groups")
    return shape


def bias_of(op: Operation, count: int) -> Tensor | None:
    bias = op.optional(2)
    if bias is not None and bias.shape != (count,):
        raise UnsupportedError("there is not one bias for each filter")
    return bias


def conv_slides(b: Builder, op: Operation) -> list[Slide]:
    """Also checks that the input and the weights fit each other."""
    sliding.spatial_rank(op)
    groups, (_, channels, *kernel) = op.attribute("group", 1), weights_shape(op)
    b.require_equal(op[0].shape[1], channels * groups, "the input's and the weights' channels")
    slides = []
    for size, (slide, after) in zip(op[0].shape[2:], sliding.slides(op, kernel), strict=True):
        room = size + slide.pad + after - slide.span
        b.require(sym.less(-1, room), "size {} is too small for the kernel", size, argument=True)
        outputs = sym.floordiv(room + slide.stride, slide.stride)
        slides.append(replace(slide, outputs=sym.maximum(outputs, 0)))
    return slides


def windows_over(b: Builder, x: Tensor, channels: int, slides: list[Slide]) -> Windows:
    """Of a convolution's input, whose channels have been checked. A Pad before it is absorbed."""
    inside, widths = b.unpadded.get(x, (x, ()))
    if slides and x.dtype.is_float and list(widths[:2]) == [(0, 0)] * 2:
        x = inside
        slides = [replace(s, pad=s.pad + w[0]) for s, w in zip(slides, widths[2:], strict=True)]
    images = sliding.as_images(x)
    images = images.restrided((*images.shape[:3], channels), lambda strides: strides)
    return Windows(images, *sliding.both_slides(slides or [Slide(1)]))


def conv_step(windows: Windows, weights: Tensor, bias: Tensor | None = None) -> Conv:
    """With a new, channels-last target."""
    dtype = weights.dtype if weights.dtype.is_float else DType.INT32
    target = empty(dtype, (*windows.positions, sym.product(weights.shape[:2])))
    return Conv(target, windows, weights, bias)


def _step_of(b: Builder, op: Operation, x: Tensor, weights: Tensor) -> Conv:
    slides, groups = conv_slides(b, op), op.attribute("group", 1)
    count, channels, *_ = weights_shape(op)
    windows = windows_over(b, x, channels * groups, slides)
    shape = (groups, count // groups, channels, windows.y.taps, windows.x.taps)
    return conv_step(windows, b.reshape(weights, shape))


def has_integer_sums(x: Quantized, weights: Quantized) -> bool:
    """Whether the scales and zero points stay the same over each window and each filter."""
    axes = range(x.values.rank)
    return x.is_uniform_along(*axes) and weights.is_uniform_along(*axes[1:])


def integer_conv(
    b: Builder, op: Operation, x: Quantized, weights: Quantized, bias: Tensor | None = None
) -> Tensor:
    """The int32 sums, zero points taken off. The operation's inputs are the real values."""
    step = replace(
        _step_of(b, op, x.values, weights.values),
        bias=bias,
        zero=Tensor(x.values.shape, x.zero).permuted([]),
        weights_zero=weights.values.part(weights.zero).permuted([0]),
    )
    return sliding.from_images(sliding.emit_windows(b, step), x.values.rank - 2)


def _split_bias(bias: Tensor, scale: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """What ORT adds to the int32 sums, because it has their scale, and what is left as float32."""
    match bias.expr:
        case Compute(op="mul", children=(Compute(op="cast", children=(whole,)), own)) if (
            whole.dtype == DType.INT32
        ):
            if own is scale.expr:
                return Tensor(bias.shape, whole), None
            fits = Tensor(bias.shape, compute("equal", own, scale.expr))
            return fits.map("where", whole, 0), fits.map("where", 0, bias.expr)
    return None, bias


def _quantized_conv(b: Builder, op: Operation, x: Quantized, weights: Quantized) -> Tensor:
    by_filter = [None, 0, *[None] * (op[0].rank - 2)]
    scale = Tensor(weights.values.shape, compute("mul", x.scale, weights.scale)).permuted([0])
    bias = bias_of(op, weights_shape(op)[0])
    whole, rest = _split_bias(bias, scale) if bias else (None, None)
    sums = integer_conv(b, op, x, weights, whole)
    real = Tensor(sums.shape, cast(sums.expr, DType.FLOAT32))
    real = real.map("mul", scale.permuted(by_filter).expr)
    return real.map("add", b.in_memory(rest).permuted(by_filter).expr) if rest else real


@operator("Conv", reads=Reads.MEMORY)
def lower_conv(b: Builder, op: Operation) -> Tensor:
    rank, (count, *window) = sliding.spatial_rank(op), weights_shape(op)
    x, weights = Quantized.behind(op[0]), Quantized.behind(op[1])
    groups = op.attribute("group", 1)
    is_depthwise = groups == count and window[0] == 1
    # ORT runs other groups as GEMMs of bytes, where omep would run them exactly.
    may_saturate = b.target.may_saturate and groups > 1 and not is_depthwise
    if x and weights and may_saturate and weights.values.dtype == DType.INT8:
        raise UnsupportedError("without VNNI, ORT's grouped convolution of int8 may saturate")
    has_kernel = groups == 1 or (is_depthwise and math.prod(window) <= _MOST_DEPTHWISE_TAPS)
    if x and weights and has_kernel and has_integer_sums(x, weights):
        result = _quantized_conv(b, op, x, weights)
    else:
        step = replace(_step_of(b, op, op[0], op[1]), bias=bias_of(op, count))
        result = sliding.from_images(sliding.emit_windows(b, step), rank)
        b.gain += microseconds(ort_conv_cycles(b, step, rank))
    if x and weights:
        b.gain += sym.hint(result.count) * qlinear_gain(
            b.target, x.values.dtype, groups, [count, *window]
        )
    return result
