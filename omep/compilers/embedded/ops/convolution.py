"""Convolutions. Their results are channels-last in memory, whatever their inputs are."""

from __future__ import annotations

from dataclasses import replace

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.steps import Call, Out
from omep.compilers.embedded.ir.tensor import Tensor, empty
from omep.compilers.embedded.ir.windows import Slide, Windows
from omep.compilers.embedded.ops import sliding
from omep.compilers.embedded.ops.registry import Operation, Reads, operator
from omep.graph import symbolic as sym

#: As in ``kernels/conv.h``.
_MOST_TAPS = 256
#: Taps times channels of a chunk: a strip's inputs stay in the L1 cache.
_CHUNK_DEPTH = 576


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _panel_vectors(b: Builder, columns: int) -> int:
    """The width that leaves no panel with a single vector, if one does."""
    vectors, usual = -(-columns // b.target.lanes), b.target.tile_vectors
    if vectors <= 3:
        return vectors
    return next((v for v in (usual, 5 - usual) if vectors % v != 1), usual)


def convolve(
    b: Builder, images: Tensor, y: Slide, x: Slide, weights: Tensor, bias: Tensor | None
) -> Tensor:
    """The weights have the static shape (groups, columns, channels, height, width)."""
    groups, columns, channels = (int(sym.hint(size)) for size in weights.shape[:3])
    windows = Windows(sliding.channels_last(b, images), y, x)
    if windows.taps > _MOST_TAPS:
        raise UnsupportedError(f"the kernel has more than {_MOST_TAPS} taps")
    chunks = -(-channels * windows.taps // _CHUNK_DEPTH)
    layout = {
        "groups": groups,
        "taps": windows.taps,
        "channels": channels,
        "columns": columns,
        "chunk": min(_round_up(-(-channels // chunks), 16), channels),
        "vectors": _panel_vectors(b, columns),
    }
    padded = _round_up(columns, b.target.lanes)
    filters = empty(weights.dtype, (groups, channels, windows.taps, padded))
    b.emit(Call("filters", {"layout": layout, "from": b.dense(weights), "to": Out(filters)}))
    if bias is not None:
        bias = b.reshape(bias, (groups, columns))
        bias = sliding.zero_padded(b, bias, [(0, 0), (0, padded - columns)])
    result = empty(images.dtype, (*windows.positions, groups * columns))
    fields = {"in": windows.field(), "layout": layout, "filters": filters, "bias": bias}
    fields |= {"out": Out(result), "out_pixel": groups * columns}
    can_finish = groups == 1 or padded == columns
    b.emit(Call("conv", fields, groups * columns if can_finish else None))
    return result


def static_weights(op: Operation) -> list[int]:
    shape = [size for size in op[1].shape if isinstance(size, int) and size > 0]
    if not len(shape) == op[1].rank == op[0].rank:
        raise UnsupportedError("the weights' shape is not static, or does not fit the input")
    if list(op.attribute("kernel_shape") or shape[2:]) != shape[2:]:
        raise UnsupportedError("kernel_shape does not fit the weights")
    return shape


@operator("Conv", reads=Reads.MEMORY)
def lower_conv(b: Builder, op: Operation) -> Tensor:
    rank, groups = sliding.spatial_rank(op), op.attribute("group", 1)
    filters, channels, *kernel = static_weights(op)
    if groups < 1 or filters % groups:
        raise UnsupportedError("the filters do not divide into the groups")
    b.require_equal(op[0].shape[1], channels * groups, "the input's and the weights' channels")
    bias = op.optional(2)
    if bias is not None and bias.shape != (filters,):
        raise UnsupportedError("there is not one bias for each filter")
    slides = []
    for size, taps, stride, dilation, (before, after) in zip(
        op[0].shape[2:],
        kernel,
        sliding.per_axis(op, "strides", rank, 1),
        sliding.per_axis(op, "dilations", rank, 1),
        sliding.paddings(op, kernel),
        strict=True,
    ):
        slide = Slide(0, taps, stride, dilation, before)
        room = size + before + after - slide.span
        b.require(sym.less(-1, room), "size {} is too small for the kernel", size, argument=True)
        slides.append(replace(slide, outputs=sym.maximum(sym.floordiv(room, stride) + 1, 0)))
    y, x = sliding.both_slides(slides)
    images = sliding.as_images(op[0])
    images = images.restrided((*images.shape[:3], channels * groups), lambda strides: strides)
    weights = b.reshape(op[1], (groups, filters // groups, channels, y.taps, x.taps))
    result = convolve(b, images, y, x, weights, bias)
    b.gain += sym.hint(result.count) * channels * y.taps * x.taps * 1e-6
    return sliding.from_images(result, rank)
