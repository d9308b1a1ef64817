"""Chooses the tile for Winograd's method, from estimates in cycles."""

from __future__ import annotations

from dataclasses import dataclass, replace

from omep.compilers.embedded.ir.windows import Windows
from omep.compilers.embedded.target import Target
from omep.graph import symbolic as sym
from omep.graph.symbolic import Size

#: As in ``kernels/conv/winograd.h``.
_MOST_CHANNELS = 4096
#: The tiles that ``kernels/conv/winograd_transforms.c`` has, as points along y and x.
_LINES, _SQUARES = ((1, 6), (1, 8), (1, 10)), ((4, 4), (6, 6), (8, 8))
#: Beyond it, a cell's tiles outgrow the cache.
_LARGEST_DILATION = 32
#: Short 1-D kernels over more channels than this are the layers of text and speech encoders. They
#: gain little, and all that follows them amplifies their rounding errors a thousandfold.
_WIDE = 128
#: Floats that memory delivers in a cycle.
_MEMORY_RATE = 1.25


@dataclass(frozen=True)
class Shapes:
    """A convolution of one group."""

    windows: Windows
    channels: int
    columns: int
    lanes: int
    has_constant_weights: bool

    def _vectors(self, count: int) -> int:
        return -(-count // self.lanes)

    def products(self, rows: Size, taps: int, share: float = 1) -> Size:
        """Two multiplications a cycle, unless the weights' way from memory takes longer."""
        # A tap of channels that lie apart is only an offset.
        depth = self.channels + (
            4 if self.channels >= 8 or self.windows.images.has_unit_stride(3) else 0.5
        )
        row = taps * share * depth * self._vectors(self.columns) * 0.52
        waiting = taps * self.channels * self.columns / _MEMORY_RATE
        return sym.maximum(rows * round(row), round(waiting))

    def direct_cycles(self) -> Size:
        windows = self.windows
        # A tap is skipped only if it is padding for a whole strip of pixels.
        share = windows.y.share_inside() * windows.x.share_inside() ** 0.5
        return self.products(windows.pixels, windows.taps, share)

    def winograd_cycles(self, tile: tuple[int, int]) -> Size:
        tiles, points = self.windows.positions[0], tile[0] * tile[1]
        for slide, size in zip((self.windows.y, self.windows.x), tile, strict=True):
            tiles *= sym.ceildiv(slide.outputs, (size - slide.taps + 1) * slide.dilation)
            tiles *= slide.dilation
        vectors = self._vectors(self.channels) + self._vectors(self.columns)
        ragged = sum(count % self.lanes > 0 for count in (self.channels, self.columns))
        transforms = round(points * (vectors * (2 + sum(tile) / 5) + 8 + 10 * ragged))
        cycles = self.products(tiles, points) + tiles * transforms
        if not self.has_constant_weights:
            cycles += (points + self.windows.taps) * self.channels * self.columns * 3 // 4
        return cycles

    def typical(self) -> Shapes:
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


def choose_tile(shapes: Shapes, target: Target) -> tuple[tuple[int, int], Size] | None:
    """The points along y and x, and whether they pay at the sizes of a run.

    The choice ``winograd`` is ``auto``, ``off``, or a number of points to use wherever it fits.
    """
    y, x = shapes.windows.y, shapes.windows.x
    choice = target.choices.get("winograd", "auto")
    if (
        choice == "off"
        or (y.stride, x.stride) != (1, 1)
        or max(x.dilation, y.dilation) > _LARGEST_DILATION
        or max(shapes.channels, shapes.columns) > _MOST_CHANNELS
    ):
        return None
    tiles = [tile for tile in (_LINES if y.taps == 1 else _SQUARES) if 1 < x.taps < tile[1]]
    tiles = [tile for tile in tiles if y.taps < tile[1]]
    if choice != "auto":
        return next(((tile, 1) for tile in tiles if tile[1] == int(choice)), None)
    if y.taps == 1 and x.taps <= 3 and min(shapes.channels, shapes.columns) > _WIDE:
        return None
    typical = shapes.typical()
    cycles = {tile: sym.hint(typical.winograd_cycles(tile)) for tile in tiles}
    # A larger tile takes more memory and rounds worse, so it has to win clearly.
    best = min(tiles, key=lambda tile: cycles[tile] * (1 + sum(tile) / 40), default=None)
    if best is None or cycles[best] > 0.9 * sym.hint(typical.direct_cycles()):
        return None
    return best, sym.less(shapes.winograd_cycles(best), shapes.direct_cycles())
