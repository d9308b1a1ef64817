"""Picks the kernel for a convolution, and lays its operands out for it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.expr import loads
from omep.compilers.embedded.ir.steps import Call, Out
from omep.compilers.embedded.ir.tensor import Tensor, empty
from omep.compilers.embedded.ir.windows import Combination, Slide, Windows
from omep.compilers.embedded.ops import sliding
from omep.compilers.embedded.ops.winograd import Shapes, choose_tile
from omep.graph import symbolic as sym

#: As in ``kernels/conv.h``.
_MOST_TAPS = 256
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

    @property
    def are_constant(self) -> bool:
        """A guess, for estimates."""
        return all(load.buffer.input is None for load in loads(self.weights.expr))


def convolve(b: Builder, windows: Windows, filters: Filters) -> Tensor:
    """A dense tensor of shape (images, height, width, filters)."""
    groups, columns, channels = filters.counts
    if columns == channels == 1 and groups > 1:
        return _along_channels(b, windows, filters, Combination.WEIGHTED_SUM)
    depth = windows.taps * channels
    dot_products = columns * (windows.taps * -(-channels // b.target.lanes) + 6)
    if groups == 1 and columns * 2 < b.target.lanes and dot_products < depth:
        return _along_channels(b, windows, filters, Combination.DOT_PRODUCT)
    if groups == 1 and channels < _FEW_CHANNELS:
        windows, filters = _for_few_channels(b, windows, filters)
    else:
        windows = replace(windows, images=sliding.channels_last(b, windows.images))
    return _along_filters(b, windows, filters)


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
    is_planar &= windows.taps * channels <= _MOST_TAPS
    if not is_planar and windows.x.dilation > 1:
        return replace(windows, images=sliding.channels_last(b, images)), filters
    widths = [
        (0, 0),
        windows.y.padding(images.shape[1]),
        windows.x.padding(images.shape[2]),
        (0, 0),
    ]
    order = [0, 3, 1, 2] if is_planar else [0, 1, 2, 3]
    images = sliding.padded(b, images, widths, order=order)
    y, x = (replace(s, pad=sym.minimum(s.pad, 0)) for s in (windows.y, windows.x))
    if is_planar:
        return Windows(images, y, x), filters
    # The taps of a row lie side by side, and count as the channels of one.
    shape = (1, columns, x.taps * channels, y.taps, 1)
    weights = b.reshape(filters.weights.arranged([0, 1, 4, 2, 3]), shape)
    return Windows(images, y, replace(x, taps=1)), Filters(weights, filters.bias)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _layout(b: Builder, groups: int, taps: int, channels: int, columns: int) -> dict[str, int]:
    """An ``omep_layout``."""
    chunks = -(-channels * taps // _CHUNK_DEPTH)
    chunk = min(_round_up(-(-channels // chunks), 16), channels)
    vectors, usual = -(-columns // b.target.lanes), b.target.tile_vectors
    if vectors > 3:
        # A last panel of a single vector would be slow.
        vectors = next((v for v in (usual, 5 - usual) if vectors % v != 1), usual)
    sizes = {"groups": groups, "taps": taps, "channels": channels, "columns": columns}
    return sizes | {"chunk": chunk, "vectors": vectors}


def _along_filters(b: Builder, windows: Windows, filters: Filters) -> Tensor:
    if windows.taps > _MOST_TAPS:
        raise UnsupportedError(f"the kernel has more than {_MOST_TAPS} taps")
    (groups, columns, channels), images = filters.counts, windows.images
    layout = _layout(b, groups, windows.taps, channels, columns)
    padded = _round_up(columns, b.target.lanes)
    packed = empty(images.dtype, (groups, windows.taps, channels, padded))
    b.emit(Call("filters", {"layout": layout, "from": b.dense(filters.weights), "to": Out(packed)}))
    bias = filters.bias and b.reshape(filters.bias, (groups, columns))
    result = empty(images.dtype, (*windows.positions, groups * columns))
    direct: dict[str, Any] = {
        "in": windows.field(),
        "channel_step": 1 if images.has_unit_stride(3) else images.strides[3],
        "layout": layout,
        "filters": packed,
        "bias": bias and sliding.padded(b, bias, [(0, 0), (0, padded - columns)]),
        "out": Out(result),
        "out_pixel": groups * columns,
    }
    # An epilogue takes whole vectors from the start of a row.
    finished_columns = groups * columns if groups == 1 or padded == columns else None
    shapes = Shapes(windows, channels, columns, b.target.lanes, filters.are_constant)
    cycles = groups * shapes.direct_cycles()
    fits = groups == 1 and direct["channel_step"] == 1 and images.shape[3] == channels
    if not (chosen := choose_tile(shapes, b.target) if fits else None):
        b.emit(Call("conv", direct, finished_columns, takes_row_stride=True))
    else:
        (points_y, points_x), is_worthwhile = chosen
        spectra = empty(images.dtype, (points_y, points_x, channels, padded))
        spectral = _layout(b, points_y * points_x, 1, channels, columns)
        tile = {"points_y": points_y, "points_x": points_x, "spectral": spectral}
        taps = {"taps_y": windows.y.taps, "taps_x": windows.x.taps, "layout": layout}
        b.emit(Call("spectra", {**tile, **taps, "from": packed, "to": Out(spectra)}))
        fields = {"direct": direct, "is_worthwhile": is_worthwhile, "spectra": spectra}
        b.emit(Call("winograd", fields | tile, finished_columns, takes_row_stride=True))
        cycles = sym.minimum(cycles, shapes.winograd_cycles(chosen[0]))
    sliding.charge(b, sym.hint(cycles))
    return result


def windows_over(x: Tensor, channels: int, slides: list[Slide]) -> Windows:
    """Of an operator's input, whose channels have been checked."""
    images = sliding.as_images(x)
    images = images.restrided((*images.shape[:3], channels), lambda strides: strides)
    return Windows(images, *sliding.both_slides(slides))
