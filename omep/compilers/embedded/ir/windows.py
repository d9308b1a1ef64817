"""The steps that slide a window over images: ``Conv`` and ``Pool``."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from omep.compilers.embedded.ir.steps import Step
from omep.compilers.embedded.ir.tensor import Shape, Tensor
from omep.graph import symbolic as sym
from omep.graph.model import DType
from omep.graph.symbolic import Size

#: Orders in memory of the axes (images, height, width, channels).
CHANNELS_LAST, PLANAR = (0, 1, 2, 3), (0, 3, 1, 2)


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

    def share_inside(self, size: Size) -> float:
        """Roughly, the taps that are not padding, over all windows of an axis of this size."""
        length, pad = max(sym.hint(self.outputs), 1) * self.stride, max(sym.hint(self.pad), 0)
        shifts = (abs(tap * self.dilation - pad) for tap in range(self.taps))
        share = 1 - sum(min(shift, pad, length) for shift in shifts) / (self.taps * length)
        return min(share, (size + self.stride - 1) / length) if isinstance(size, int) else share

    def padding(self, size: Size) -> tuple[Size, Size]:
        """How far the windows reach out before and after an axis of this size."""
        end = (self.outputs - 1) * self.stride + self.span - self.pad
        return sym.maximum(self.pad, 0), sym.maximum(end - size, 0)


@dataclass(frozen=True)
class Windows:
    """The windows of a convolution or a pool, one for each pixel of its result."""

    #: Of shape (images, height, width, channels). A sequence is an image of one row.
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

    @property
    def is_pointwise(self) -> bool:
        """Whether the windows are just the pixels."""
        is_dense = self.y.stride == self.x.stride == 1 and set(self.padding()) == {(0, 0)}
        return self.taps == 1 and is_dense

    @property
    def has_planar_images(self) -> bool:
        """Whether each channel lies by itself, as in ONNX's order of axes."""
        return self.images.shape[3] == 1 or self.images.innermost_axis() != 3

    def shares_inside(self) -> tuple[float, float]:
        _, height, width, _ = self.images.shape
        return self.y.share_inside(height), self.x.share_inside(width)

    def padding(self) -> list[tuple[Size, Size]]:
        """How far the windows reach out of the images, along each axis."""
        _, height, width, _ = self.images.shape
        return [(0, 0), self.y.padding(height), self.x.padding(width), (0, 0)]

    def over_padded(self, images: Tensor) -> Windows:
        """The same windows, over the images with their padding around them."""
        y, x = (replace(s, pad=sym.minimum(s.pad, 0)) for s in (self.y, self.x))
        return Windows(images, y, x)

    def for_gains(self) -> Windows:
        """Strides shrink a typical size to nothing, so a dynamic one gets a floor."""
        least = 64 if self.y.outputs == 1 else 8
        y, x = (
            s if isinstance(s.outputs, int) else replace(s, outputs=max(sym.hint(s.outputs), least))
            for s in (self.y, self.x)
        )
        return Windows(self.images, y, x)


@dataclass(frozen=True, eq=False)
class WindowStep(Step):
    #: Of shape (images, height, width, channels), and the whole of its buffer.
    target: Tensor
    windows: Windows
    #: Whether the target lies in the order ``PLANAR``. If not, it is channels-last.
    is_planar: bool = field(default=False, kw_only=True)

    def sources(self) -> tuple[Tensor, ...]:
        return (self.windows.images,)

    def targets(self) -> tuple[Tensor, ...]:
        return (self.target,)

    def own_sizes(self) -> tuple[Size, ...]:
        return self.windows.y.pad, self.windows.x.pad

    @property
    def counts(self) -> tuple[int, int, int]:
        """The groups, and each one's columns and channels. For a pool, the first may be a guess."""
        return sym.hint(self.target.shape[3]), 1, 1


@dataclass(frozen=True, eq=False)
class Conv(WindowStep):
    """Each window times each filter, in float32 or from bytes to int32. Padding counts as 0."""

    #: Of the static shape (groups, columns, channels, height, width). A column is a filter.
    weights: Tensor
    #: One for each filter, of the target's type.
    bias: Tensor | None = None
    #: For bytes: the int32 zero points, one for the images and one for each filter.
    zero: Tensor | None = None
    weights_zero: Tensor | None = None

    def sources(self) -> tuple[Tensor, ...]:
        optional = (x for x in (self.bias, self.zero, self.weights_zero) if x is not None)
        return self.windows.images, self.weights, *optional

    @property
    def counts(self) -> tuple[int, int, int]:
        groups, columns, channels = map(sym.hint, self.weights.shape[:3])
        return groups, columns, channels

    @property
    def is_depthwise(self) -> bool:
        return self.counts[1:] == (1, 1)


@dataclass(frozen=True, eq=False)
class Pool(WindowStep):
    """The sum or the maximum of each window, channel by channel, without its padding.

    As in ORT, a maximum starts from the lowest finite value and passes over NaN.
    """

    #: ``add`` or ``max``.
    op: str

    def operand_types(self) -> tuple[DType, DType]:
        return self.target.dtype, self.target.dtype
