"""Estimates in cycles for convolutions and pools, in omep's kernels and in ORT's.

A row of the table gains minus its own time. The operator adds ORT's time, which depends on more
than the step: a ConvTranspose may become several ``Conv`` steps.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from omep.compilers.embedded.builder import Builder
from omep.compilers.embedded.ir.windows import Conv, Windows, WindowStep
from omep.compilers.embedded.kernels.conv.calls import MOST_WINOGRAD_CHANNELS
from omep.compilers.embedded.target import Target
from omep.graph import symbolic as sym
from omep.graph.model import DType
from omep.graph.symbolic import Size

#: A Winograd tile's points along y and x.
Points = tuple[int, int]

_CYCLES_PER_MICROSECOND = 3000
#: Floats that memory delivers in a cycle.
_MEMORY_RATE = 1.25
#: The tiles that ``kernels/conv/winograd_transforms.c`` has.
_LINES, _SQUARES = ((1, 6), (1, 8), (1, 10)), ((4, 4), (6, 6), (8, 8))
#: Beyond it, a cell's tiles outgrow the cache.
_LARGEST_DILATION = 32
#: Short 1-D kernels over more channels than this are the layers of text and speech encoders. They
#: gain little, and all that follows them amplifies their rounding errors a thousandfold.
_WIDE = 128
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
        share = windows.y.share_inside() * windows.x.share_inside() ** 0.5
        return self.gemm(windows.pixels, windows.taps, share)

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


def winograd_tile(b: Builder, step: Conv) -> tuple[Points, Size] | None:
    """The best tile, if there is a good one, and whether it pays at the sizes of a run.

    The choice ``winograd`` is ``auto``, ``off``, or a number of points to use wherever it fits.
    """
    (groups, columns, channels), y, x = step.counts, step.windows.y, step.windows.x
    choice = b.target.choices.get("winograd", "auto")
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
    return best, sym.less(costs.winograd(best), costs.direct())


def transposing_cycles(step: WindowStep) -> float:
    """For a kernel that takes its images channels-last."""
    images = step.windows.images
    if images.has_unit_stride(3) or images.innermost_axis() == 3:
        return 0
    # Some result, most likely as large as this one, will have to be turned back.
    elements = sym.hint(images.count + step.target.count)
    return elements * (0.5 if sym.hint(images.shape[3]) >= 8 else 2)


def ort_conv_cycles(b: Builder, step: Conv, rank: int) -> float:
    (groups, columns, channels), lanes = step.counts, b.target.lanes
    costs = GroupCosts.of(b, step).for_gains()
    windows = costs.windows
    pixels = sym.hint(windows.pixels)
    has_blocked_kernel = rank == 2 and costs.has_constant_weights
    if has_blocked_kernel and step.is_depthwise and groups >= lanes:
        return pixels * groups * (windows.taps * 0.8 + 4) / lanes
    if (
        has_blocked_kernel
        and columns > 1
        and (groups == 1 or columns % lanes == channels % lanes == 0)
    ):
        share = windows.y.share_inside() * windows.x.share_inside()
        return groups * sym.hint(costs.gemm(pixels, windows.taps, share))
    # It copies each window, and multiplies matrices.
    depth = windows.taps * channels
    row = depth * (0.4 * (windows.taps > 1) + columns / lanes * 0.55) + columns * 0.3
    return groups * max(pixels * row, sym.hint(costs.gemm(0, windows.taps)))


def ort_conv_transpose_cycles(target: Target, terms: Size, channels: int) -> float:
    """It multiplies matrices, and then adds each term to its place one by one."""
    return sym.hint(terms) * (channels / target.lanes * 0.53 + 0.8)


def ort_pool_cycles(target: Target, windows: Windows, rank: int) -> float:
    # It has vector code only for two axes.
    lanes = target.lanes if rank == 2 else 1.5
    results = sym.hint(windows.for_gains().pixels * windows.images.shape[3])
    return results * (windows.taps * 0.8 + 4) / lanes


def qlinear_gain(target: Target, dtype: DType, outputs: Size, depth: int) -> float:
    """Microseconds, beside the GEMM's. ORT goes from bytes to bytes, with no im2col."""
    if target.has_byte_dots or not (target.is_native and target.lanes == 8):
        # Only on plain AVX2 is omep known to be faster.
        return sym.hint(outputs) * (-1e-3 - depth * 3e-6)
    # ORT runs some operators on signed bytes in float32.
    return sym.hint(outputs) * (depth * 3e-7 - (6e-4 if dtype == DType.UINT8 else 2e-4))
