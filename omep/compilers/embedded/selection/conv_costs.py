"""Estimates in cycles for convolutions and pools, in omep's kernels and in ORT's.

A row of the table gains minus its own time. The operator adds ORT's time, which depends on more
than the step: a ConvTranspose may become several ``Conv`` steps.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from omep.compilers.embedded.builder import Builder, storing_cost
from omep.compilers.embedded.ir.expr import Compute, full_loads
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.ir.windows import Conv, Windows, WindowStep
from omep.compilers.embedded.kernels.conv.calls import PLANAR_FILTERS
from omep.compilers.embedded.kernels.winograd.calls import MOST_WINOGRAD_CHANNELS
from omep.compilers.embedded.target import Target
from omep.graph import symbolic as sym
from omep.graph.model import DType
from omep.graph.symbolic import Size

#: A Winograd tile's points along y and x.
Points = tuple[int, int]

_CYCLES_PER_MICROSECOND = 3000
#: Floats that memory delivers in a cycle.
_MEMORY_RATE = 1.25
#: The tiles that ``kernels/winograd/winograd_transforms.c`` has.
_LINES, _SQUARES = ((1, 6), (1, 8), (1, 10)), ((4, 4), (6, 6), (8, 8))
#: Beyond it, a cell's tiles outgrow the cache.
_LARGEST_DILATION = 32
#: Short 1-D kernels over more channels than this are the layers of text and speech encoders. They
#: gain little, and all that follows them amplifies their rounding errors a thousandfold.
_WIDE = 128
#: Transformed filters may take so many bytes, and one more for each few bytes of filters.
_FREE_BYTES, _BYTES_FOR_ONE = 80 * 2**20, 4
#: Up to so many channels, a layer does little work for each element that it reads.
_NARROW = 64
#: A first layer with so many vectors of filters is most likely followed by channels-last ones.
_WIDE_VECTORS = 4
#: With so many filters and terms, a GEMM of bytes on AVX2 can sum in int16, as ORT's does not.
_BOUNDED = 128
#: With fewer channels than this, moving from tap to tap would cost more than a tap's work.
FEW_CHANNELS = 8


def microseconds(cycles: float) -> float:
    return cycles / _CYCLES_PER_MICROSECOND


@dataclass(frozen=True)
class GroupCosts:
    """Of one group of a convolution, whose vectors run along the filters."""

    windows: Windows
    channels: int
    columns: int
    lanes: int
    has_constant_weights: bool

    @classmethod
    def of(cls, b: Builder, step: Conv) -> GroupCosts:
        _, columns, channels = step.counts
        return cls(step.windows, channels, columns, b.target.lanes, b.is_constant(step.weights))

    def _vectors(self, count: int) -> int:
        return -(-count // self.lanes)

    def gemm(self, rows: Size, taps: int, share: float = 1) -> Size:
        """Two multiplications a cycle, unless the weights' way from memory takes longer."""
        # A tap of channels that lie apart is only an offset.
        adjoin = self.channels >= FEW_CHANNELS or self.windows.images.has_unit_stride(3)
        depth = self.channels + (4 if adjoin else 0.5)
        row = taps * share * depth * self._vectors(self.columns) * 0.52
        waiting = taps * self.channels * self.columns / _MEMORY_RATE
        return sym.maximum(rows * round(row), round(waiting))

    def direct(self) -> Size:
        windows = self.windows
        # A tap is skipped only if it is padding for all pixels of a register tile.
        down, across = windows.shares_inside()
        return self.gemm(windows.pixels, windows.taps, down * across**0.5)

    def winograd(self, tile: Points) -> Size:
        tiles, points = self.windows.positions[0], tile[0] * tile[1]
        for slide, size in zip((self.windows.y, self.windows.x), tile, strict=True):
            tiles *= sym.ceildiv(slide.outputs, (size - slide.taps + 1) * slide.dilation)
            tiles *= slide.dilation
        vectors = self._vectors(self.channels) + self._vectors(self.columns)
        ragged = sum(count % self.lanes > 0 for count in (self.channels, self.columns))
        transforms = round(points * (vectors * (2 + sum(tile) / 5) + 8 + 10 * ragged))
        cycles = self.gemm(tiles, points) + tiles * transforms
        if not self.has_constant_weights:
            cycles += (points + self.windows.taps) * self.channels * self.columns * 3 // 4
        return cycles

    def for_gains(self) -> GroupCosts:
        return replace(self, windows=self.windows.for_gains())

    def typical(self) -> GroupCosts:
        """With a guess for each dynamic size: the more channels, the smaller the image."""
        windows, width = self.windows, max(self.channels, self.columns)
        side = 100_000 // width if windows.y.outputs == 1 else 4000 // width
        y, x = (
            slide if isinstance(slide.outputs, int) else replace(slide, outputs=max(side, 8))
            for slide in (windows.y, windows.x)
        )
        images = windows.images
        if not isinstance(images.shape[0], int):
            images = images.sliced(0, 0, 1)
        return replace(self, windows=Windows(images, y, x))


class _WinogradBudget:
    """The bytes that a region may keep of transformed filters, which take several times their own.

    The first layers are served first: in most networks they have the most pixels for each weight.
    """

    def __init__(self, b: Builder) -> None:
        self.left = _FREE_BYTES


def _earn(b: Builder, weights: Tensor) -> None:
    b.once(_WinogradBudget).left += sym.hint(weights.count) * 4 // _BYTES_FOR_ONE


def _spend(b: Builder, weights: Tensor, points: int) -> bool:
    budget, size = b.once(_WinogradBudget), sym.hint(sym.product(weights.shape[:3])) * points * 4
    fits = size <= budget.left
    budget.left -= size * fits
    return fits


def winograd_tile(b: Builder, step: Conv) -> tuple[Points, Size] | None:
    """The best tile, if there is a good one, and whether it pays at the sizes of a run.

    The choice ``winograd`` is ``auto``, ``off``, or a number of points to use wherever it fits.
    """
    (groups, columns, channels), y, x = step.counts, step.windows.y, step.windows.x
    choice = b.target.choices.get("winograd", "auto")
    b.once(_earn, step.weights)
    if (
        choice == "off"
        or (groups, y.stride, x.stride) != (1, 1, 1)
        or channels < FEW_CHANNELS
        or max(x.dilation, y.dilation) > _LARGEST_DILATION
        or max(channels, columns) > MOST_WINOGRAD_CHANNELS
    ):
        return None
    tiles = [tile for tile in (_LINES if y.taps == 1 else _SQUARES) if 1 < x.taps < tile[1]]
    tiles = [tile for tile in tiles if y.taps < tile[1]]
    if choice != "auto":
        return next(((tile, 1) for tile in tiles if tile[1] == int(choice)), None)
    if y.taps == 1 and x.taps <= 3 and min(channels, columns) > _WIDE:
        return None
    costs = GroupCosts.of(b, step)
    typical = costs.typical()
    cycles = {tile: sym.hint(typical.winograd(tile)) for tile in tiles}
    # A larger tile takes more memory and rounds worse, so it has to win clearly.
    best = min(tiles, key=lambda tile: cycles[tile] * (1 + sum(tile) / 40), default=None)
    if best is None or cycles[best] > 0.9 * sym.hint(typical.direct()):
        return None
    if costs.has_constant_weights and not b.once(_spend, step.weights, math.prod(best)):
        return None
    return best, sym.less(costs.winograd(best), costs.direct())


def planar_cycles(b: Builder, step: WindowStep) -> float:
    (groups, columns, channels), lanes = step.counts, b.target.lanes
    windows = step.windows.for_gains()
    (images, height, width), y, x = map(sym.hint, windows.positions), windows.y, windows.x
    reach, tiles = (x.span - 1) // x.stride, -(-columns // PLANAR_FILTERS)
    filters = -(-columns // tiles)
    # Half of the last register tile is wasted, or most of the only one.
    tile = lanes * max(8 // filters, 3)
    length = max(height * (width + reach) + tile / 2, tile)
    depth = channels * windows.taps
    combining = length / lanes * tiles * (depth * max(filters * 0.55, 0.8) + filters * 1.5)

    phases = math.prod(min(s.taps, s.stride // math.gcd(s.stride, s.dilation)) for s in (y, x))
    is_vector = x.stride <= 2 and width >= lanes
    row = 20 + width * (2 * x.stride / lanes if is_vector else 1.5)
    copying = channels * phases * (height + (y.span - 1) // y.stride) * row
    if reach and height > 1:
        copying += columns * height * (8 + width * (1 / lanes if width >= lanes else 1))
    cycles = images * groups * (combining + copying + 100 + 60 * phases) + 300 + 2 * depth
    outward = _transposing(windows.pixels * groups * columns, groups * columns)
    if windows.has_planar_images:
        is_stem = channels < FEW_CHANNELS and columns >= _WIDE_VECTORS * lanes
        return cycles + outward * (is_stem and b.has_later_layers)
    # The layers around it are channels-last.
    return cycles + _transposing(_input_elements(step), groups * channels) + outward


def _transposing(elements: Size, channels: Size) -> float:
    """Between planar and channels-last."""
    if channels == 1:
        return 0
    return sym.hint(elements) * (0.6 if sym.hint(channels) >= 8 else 1.5)


def padding_cycles(step: WindowStep) -> float:
    """To copy the images with their padding around them, if there is any."""
    is_padded = any(pair != (0, 0) for pair in step.windows.padding())
    return sym.hint(_input_elements(step)) * 0.4 * is_padded


def turning_back_cycles(step: WindowStep) -> float:
    """Once a chain of layers goes channels-last, some result like this must be turned back."""
    columns = step.target.shape[3]
    pixels = step.windows.for_gains().pixels
    is_first = step.windows.has_planar_images or _reads_input(step)
    return _transposing(pixels * columns, columns) * is_first


def _reads_input(step: WindowStep) -> bool:
    """A mask or a scale that is broadcast over a later layer's images does not count."""
    return any(load.buffer.input is not None for load in full_loads(step.windows.images.expr))


def doubt(step: WindowStep) -> float:
    """The share of a layer's estimated time by which it has to win.

    Along a network the errors of the estimates even out, so only its first layer has any. It has
    more if its images may turn out tiny, which costs the planar kernel and the pools most.
    """
    if not _reads_input(step):
        return 0
    _, height, width, channels = step.windows.images.shape
    is_static = isinstance(height, int) and isinstance(width, int)
    if not isinstance(step, Conv):
        return 1 if is_static else 2.5
    if is_static:
        return 0.15
    return 1 if step.is_planar and sym.hint(channels) >= FEW_CHANNELS else 0.4


def transposing_cycles(step: WindowStep) -> float:
    """For a kernel that takes its images channels-last."""
    images = step.windows.images
    inward = _transposing(_input_elements(step), images.shape[3])
    return inward * step.windows.has_planar_images + turning_back_cycles(step)


def _input_elements(step: WindowStep) -> Size:
    windows = step.windows.for_gains()
    return windows.pixels * windows.y.stride * windows.x.stride * windows.images.shape[3]


def _ort_reordering(step: WindowStep, lanes: int) -> float:
    """To ORT's blocked layout and back, which a chain of its layers pays once, as a region does."""
    images = step.windows.images
    if not _reads_input(step):
        return 0
    is_reordered = sym.hint(images.shape[3]) >= lanes
    results = step.windows.for_gains().pixels * sym.maximum(step.target.shape[3], lanes // 2)
    return 0.5 * sym.hint(_input_elements(step) * is_reordered + results)


def _activation_cycles(step: WindowStep) -> float:
    """Lowering takes an activation that is not yet stored for a gain, but ORT fuses it as well.

    It even spares the epilogue's pass. Beside a narrow layer, others gain no more than a clamp.
    """
    images = step.windows.images
    is_clamp = isinstance(images.expr, Compute) and images.expr.op in ("max", "min")
    if images.is_view or not (is_clamp or sym.hint(images.shape[3]) <= _NARROW):
        return 0
    elements = sym.hint(_input_elements(step))
    return storing_cost(images) * _CYCLES_PER_MICROSECOND + 0.25 * elements


def ort_conv_cycles(b: Builder, step: Conv, rank: int) -> float:
    (groups, columns, channels), lanes = step.counts, b.target.lanes
    costs = GroupCosts.of(b, step).for_gains()
    windows = costs.windows
    pixels, waiting = sym.hint(windows.pixels), sym.hint(costs.gemm(0, windows.taps))
    if rank == 2 and costs.has_constant_weights:
        besides = _ort_reordering(step, lanes) - _activation_cycles(step)
        if step.is_depthwise and groups >= lanes:
            return pixels * groups * (windows.taps * 0.8 + 1.2) / lanes + besides
        if groups == 1 or columns % lanes == channels % lanes == 0:
            taps = windows.taps * math.prod(windows.shares_inside())
            depth = taps * (channels + (4 if channels >= lanes else 0.5))
            row = max(depth * 0.52, 4) * -(-columns // lanes)
            return groups * max(pixels * row, waiting) + besides
    # It copies each window, and multiplies matrices.
    copying = 0.4 if windows.taps > 1 else 0.15
    row = windows.taps * channels * (copying + columns / lanes * 0.55) + columns * 0.3
    return groups * max(pixels * row, waiting)


def scattering_cycles(target: Target, result: Tensor) -> float:
    """To put the phases of a transposed convolution in their places."""
    *pixels, columns = map(sym.hint, result.shape)
    return math.prod(pixels) * (4 + 2 * columns) * (columns < target.lanes)


def ort_conv_transpose_cycles(target: Target, terms: Size, channels: int) -> float:
    """It multiplies matrices, and then adds each term to its place one by one."""
    return sym.hint(terms) * (channels / target.lanes * 0.53 + 0.8)


def ort_pool_cycles(target: Target, windows: Windows, rank: int, is_half: bool) -> float:
    # It has vector code only for two axes. For half floats it finds that code only if it is also
    # left a node with half weights, so declining such a pool may make it many times slower.
    lanes = 0.25 if is_half else target.lanes if rank == 2 else 1.5
    *rows, width = map(sym.hint, (windows.images.shape[3], *windows.for_gains().positions))
    return math.prod(rows) * (width * (windows.taps * 0.8 + 4) / lanes + 15)


def qlinear_gain(target: Target, dtype: DType, groups: int, shape: Sequence[int]) -> float:
    """Microseconds for each output of a quantized layer, beside its kernel's gain.

    The shape is that of the weights. The figures are from AVX2, and stand in for other CPUs too.
    """
    count, channels, depth = shape[0], shape[1], math.prod(shape[1:])
    # Lowering counts on sparing a store of the results, but ORT goes from bytes to bytes too,
    # except that on x86 it runs some layers of signed bytes in float32.
    gain = -2e-4 if dtype == DType.INT8 and target.has_avx2 else -5e-4
    if target.may_saturate and min(count // groups, depth) >= _BOUNDED:
        gain += depth * 6e-7
    if groups == 1 and channels % 4 == count % 8 == 0 and count >= 16:
        # ORT's own kernel for such layers quantizes the sums while they are in registers.
        return gain - 7e-5
    has_own_kernel = groups == count and channels == 1 and groups % 16 == 0
    return gain + (1e-4 if has_own_kernel else 5e-4)
