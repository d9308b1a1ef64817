"""Picks the kernel for a convolution, and lays its operands out for it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.calls import Out
from omep.compilers.embedded.ir.tensor import Tensor, empty
from omep.compilers.embedded.ir.windows import Combination, Slide, Windows
from omep.compilers.embedded.kernels.conv.calls import (
    MOST_CHUNK,
    MOST_OFFSETS,
    MOST_TAPS,
    DirectConv,
    Layout,
    PackFilters,
    Spectra,
    WindowsStruct,
    Winograd,
)
from omep.compilers.embedded.ops.conv import sliding
from omep.compilers.embedded.ops.conv.winograd import Shapes, choose_tile
from omep.graph import symbolic as sym
from omep.graph.symbolic import Size

#: Weights of a run that are this many would leave the cache between their packing and their use.
_MANY_WEIGHTS = 2**16
#: Taps times channels of a chunk: a strip's inputs stay in the L1 cache.
_CHUNK_DEPTH = 576
#: With fewer channels than this, moving from tap to tap would cost more than a tap's work.
_FEW_CHANNELS = 8


@dataclass(frozen=True)
class Filters:
    #: Of the static shape (groups, columns, channels, height, width).
    weights: Tensor
    #: One for each group and column.
    bias: Tensor | None

    @property
    def counts(self) -> tuple[int, int, int]:
        """The groups, and each one's columns and channels."""
        groups, columns, channels = map(sym.hint, self.weights.shape[:3])
        return groups, columns, channels


def convolve(b: Builder, windows: Windows, filters: Filters) -> Tensor:
    """A dense tensor of shape (images, height, width, filters)."""
    groups, columns, channels = filters.counts
    if columns == channels == 1 and groups > 1:
        return _along_channels(b, windows, filters, Combination.WEIGHTED_SUM)
    if groups == 1 and columns * 2 < b.target.lanes and _prefers_dot_products(b, windows, filters):
        return _along_channels(b, windows, filters, Combination.DOT_PRODUCT)
    if groups == 1 and channels < _FEW_CHANNELS:
        windows, filters = _for_few_channels(b, windows, filters)
    else:
        windows = replace(windows, images=sliding.channels_last(b, windows, groups * columns))
    return _along_filters(b, windows, filters)


def shapes_of(b: Builder, windows: Windows, filters: Filters) -> Shapes:
    _, columns, channels = filters.counts
    return Shapes(windows, channels, columns, b.target.lanes, b.is_constant(filters.weights))


def _prefers_dot_products(b: Builder, windows: Windows, filters: Filters) -> bool:
    shapes = shapes_of(b, windows, filters).typical()
    cycles = shapes.direct_cycles()
    if chosen := choose_tile(shapes, b.target):
        cycles = shapes.winograd_cycles(chosen[0])
    each = shapes.columns * (windows.taps * -(-shapes.channels // shapes.lanes) * 0.8 + 4)
    return each * sym.hint(shapes.windows.pixels) < sym.hint(cycles)


def _along_channels(b: Builder, windows: Windows, filters: Filters, kind: Combination) -> Tensor:
    groups, columns, _ = filters.counts
    order = [1, 2, 3, 4, 0] if groups > 1 else [0, 1, 3, 4, 2]
    weights = b.dense(filters.weights.arranged(order))
    bias = filters.bias and b.dense(filters.bias)
    return sliding.channelwise(b, windows, kind, groups * columns, weights, bias)


def _for_few_channels(b: Builder, windows: Windows, filters: Filters) -> tuple[Windows, Filters]:
    """Pads the images, so that a window can be read without a look at each tap."""
    images, (_, columns, channels) = windows.images, filters.counts
    if windows.taps == 1 and images.has_unit_stride(3):
        return windows, filters
    is_planar = channels > 1 and images.innermost_axis() != 3
    is_planar &= windows.taps * channels <= MOST_OFFSETS
    if not is_planar and windows.x.dilation > 1:
        return replace(windows, images=sliding.channels_last(b, windows, columns)), filters
    widths = [
        (0, 0),
        windows.y.padding(images.shape[1]),
        windows.x.padding(images.shape[2]),
        (0, 0),
    ]
    order = [0, 3, 1, 2] if is_planar else [0, 1, 2, 3]
    images = b.padded(images, widths, order=order)
    y, x = (replace(s, pad=sym.minimum(s.pad, 0)) for s in (windows.y, windows.x))
    if is_planar:
        return Windows(images, y, x), filters
    # The taps of a row lie side by side, and count as the channels of one.
    shape = (1, columns, x.taps * channels, y.taps, 1)
    weights = b.reshape(filters.weights.arranged([0, 1, 4, 2, 3]), shape)
    return Windows(images, y, replace(x, taps=1)), Filters(weights, filters.bias)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _layout(b: Builder, groups: int, taps: int, channels: int, columns: int) -> Layout:
    chunks = -(-channels * taps // _CHUNK_DEPTH)
    chunk = min(_round_up(-(-channels // chunks), 16), channels)
    vectors, usual = -(-columns // b.target.lanes), b.target.tile_vectors
    if vectors > 3:
        # A last panel of a single vector would be slow.
        vectors = next((v for v in (usual, 5 - usual) if vectors % v != 1), usual)
    return Layout(groups, taps, channels, columns, chunk, vectors)


def _block_groups(b: Builder, layout: Layout) -> int:
    """As many groups as fill a few cache lines, and whole vectors."""
    unit = b.target.lanes // math.gcd(layout.columns, b.target.lanes)
    groups = min(_round_up(-(-64 // layout.columns), unit), layout.groups)
    fits = layout.chunk == layout.channels and groups * layout.chunk <= MOST_CHUNK
    return groups if fits else 1


def _along_filters(b: Builder, windows: Windows, filters: Filters) -> Tensor:
    if windows.taps > MOST_TAPS and windows.images.has_unit_stride(3):
        raise UnsupportedError(f"the kernel has more than {MOST_TAPS} taps")
    (groups, columns, channels), images = filters.counts, windows.images
    layout = _layout(b, groups, windows.taps, channels, columns)
    padded, block_groups = _round_up(columns, b.target.lanes), _block_groups(b, layout)
    bias = filters.bias and b.reshape(filters.bias, (groups, columns))
    result = empty(images.dtype, (*windows.positions, groups * columns))
    channel_step = 1 if images.has_unit_stride(3) else images.strides[3]
    shapes, weights = shapes_of(b, windows, filters), b.dense(filters.weights)
    fits = groups == 1 and channel_step == 1 and images.shape[3] == channels
    chosen = choose_tile(shapes, b.target) if fits else None
    is_late = not shapes.has_constant_weights and sym.hint(weights.count) >= _MANY_WEIGHTS
    packed = None
    if not (is_late and not chosen and block_groups == 1):
        packed = empty(images.dtype, (groups, windows.taps, channels, padded))
        b.emit(PackFilters(layout, weights, Out(packed)))
    direct = DirectConv(
        in_=WindowsStruct.of(windows),
        channel_step=channel_step,
        layout=layout,
        filters=packed,
        weights=None if packed else weights,
        block_groups=block_groups,
        bias=bias and b.padded(bias, [(0, 0), (0, padded - columns)]),
        out=Out(result),
        out_pixel=groups * columns,
        # An epilogue takes whole vectors from the start of a row.
        can_finish=block_groups == groups or block_groups * columns % b.target.lanes == 0,
    )

    shapes = replace(shapes, windows=windows.for_gains())
    cycles = groups * shapes.direct_cycles()
    if not shapes.has_constant_weights:
        sliding.charge(b, sym.hint(weights.count) * 0.5)
    if padded != columns:
        sliding.charge(b, sym.hint(shapes.windows.pixels) * groups * 6)
    b.emit(_winograd(b, windows, direct, *chosen) if chosen else direct)
    if chosen:
        cycles = sym.minimum(cycles, shapes.winograd_cycles(chosen[0]))
    sliding.charge(b, sym.hint(cycles))
    return result


def _winograd(
    b: Builder, windows: Windows, direct: DirectConv, points: tuple[int, int], pays: Size
) -> Winograd:
    layout, packed = direct.layout, direct.filters
    assert packed is not None
    spectra = empty(packed.dtype, (*points, *packed.shape[2:]))
    spectral = _layout(b, math.prod(points), 1, layout.channels, layout.columns)
    taps = windows.y.taps, windows.x.taps
    b.emit(Spectra(*points, *taps, layout, packed, spectral, Out(spectra)))
    return Winograd(direct, pays, *points, spectral, spectra)


def windows_over(b: Builder, x: Tensor, channels: int, slides: list[Slide]) -> Windows:
    """Of a convolution's input, whose channels have been checked."""
    inside, widths = b.unpadded.get(x, (x, ()))
    if slides and list(widths[:2]) == [(0, 0)] * 2:
        x = inside
        slides = [replace(s, pad=s.pad + w[0]) for s, w in zip(slides, widths[2:], strict=True)]
    images = sliding.as_images(x)
    images = images.restrided((*images.shape[:3], channels), lambda strides: strides)
    return Windows(images, *sliding.both_slides(slides or [Slide(1)]))
