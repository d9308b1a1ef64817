"""Windows that slide over images, as ``kernels/conv/window.h`` takes them."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace

from omep.compilers.embedded.ir.tensor import Shape, Tensor
from omep.graph import symbolic as sym
from omep.graph.symbolic import Size


class Combination(enum.IntEnum):
    """What ``kernels/conv/channelwise.h`` makes of a window."""

    WEIGHTED_SUM = 0
    MAXIMUM = 1
    SUM = 2
    DOT_PRODUCT = 3


@dataclass(frozen=True)
class Slide:
    """Along one axis, tap t of output o reads position ``o * stride + t * dilation - pad``."""

    outputs: Size
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    pad: Size = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def share_inside(self) -> float:
        """Roughly, the taps that are not padding, over all windows."""
        length, pad = max(sym.hint(self.outputs), 1) * self.stride, max(sym.hint(self.pad), 0)
        shifts = (abs(tap * self.dilation - pad) for tap in range(self.taps))
        return 1 - sum(min(shift, pad, length) for shift in shifts) / (self.taps * length)

    def padding(self, size: Size) -> tuple[Size, Size]:
        """How far the windows reach out before and after an axis of this size."""
        end = (self.outputs - 1) * self.stride + self.span - self.pad
        return sym.maximum(self.pad, 0), sym.maximum(end - size, 0)


@dataclass(frozen=True)
class Windows:
    #: A view of shape (images, height, width, channels).
    images: Tensor
    y: Slide
    x: Slide

    @property
    def taps(self) -> int:
        return self.y.taps * self.x.taps

    @property
    def positions(self) -> Shape:
        return self.images.shape[0], self.y.outputs, self.x.outputs

    @property
    def pixels(self) -> Size:
        return sym.product(self.positions)

    def for_gains(self) -> Windows:
        """Strides shrink a typical size to nothing, so a dynamic one gets a floor."""
        least = 64 if self.y.outputs == 1 else 8
        y, x = (
            s if isinstance(s.outputs, int) else replace(s, outputs=max(sym.hint(s.outputs), least))
            for s in (self.y, self.x)
        )
        return Windows(self.images, y, x)
