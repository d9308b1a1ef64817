"""The calls of this folder's kernels. Their headers explain the fields."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Self

from omep.compilers.embedded.ir.calls import (
    NOT_IN_C,
    Call,
    Epilogue,
    MatrixCall,
    Out,
    Struct,
)
from omep.compilers.embedded.ir.tensor import Tensor, view
from omep.compilers.embedded.ir.windows import Windows
from omep.compilers.embedded.kernels.headers import constants_of
from omep.graph import symbolic as sym
from omep.graph.symbolic import Size

MOST_TAPS, MOST_CHUNK, MOST_OFFSETS = (
    constants_of("conv/direct_conv.h")[name] for name in ("MOST_TAPS", "MOST_CHUNK", "MOST_OFFSETS")
)
MOST_PLANAR_DEPTH, PLANAR_FILTERS = (
    constants_of("conv/planar_conv.h")[name] for name in ("MOST_PLANAR_DEPTH", "PLANAR_FILTERS")
)
WEIGHTED_SUM, MAXIMUM, SUM, DOT_PRODUCT = (
    constants_of("conv/window.h")[name]
    for name in ("WEIGHTED_SUM", "MAXIMUM", "SUM", "DOT_PRODUCT")
)


@dataclass(frozen=True, eq=False)
class AxisStruct(Struct):
    size: Size
    step: Size
    outputs: Size
    taps: int
    stride: int
    dilation: int
    pad: Size


@dataclass(frozen=True, eq=False)
class WindowsStruct(Struct):
    data: Tensor
    images: Size
    image_step: Size
    y: AxisStruct
    x: AxisStruct

    @classmethod
    def of(cls, windows: Windows) -> WindowsStruct:
        shape, strides = windows.images.shape, windows.images.strides
        y, x = (
            AxisStruct(shape[a], strides[a], **vars(s)) for a, s in ((1, windows.y), (2, windows.x))
        )
        return cls(windows.images, shape[0], strides[0], y, x)


@dataclass(frozen=True, eq=False)
class FilterLayout(Struct):
    groups: int
    taps: int
    channels: int
    columns: int
    chunk: int
    vectors: int


@dataclass(frozen=True, eq=False)
class PackFilters(Call):
    header = "conv/pack_filters.h"

    layout: FilterLayout
    from_: Tensor
    to: Out


@dataclass(frozen=True, eq=False, kw_only=True)
class _PixelsCall(MatrixCall):
    """Writes a matrix with a row for each pixel."""

    in_: WindowsStruct
    out: Out
    out_pixel: Size
    epilogue: Epilogue | None = None
    companion: Tensor | None = None
    can_finish: bool = field(default=True, metadata=NOT_IN_C)

    def result(self) -> Tensor | None:
        out = self.out.tensor
        if not (self.can_finish and out.covers_buffer):
            return None
        return view(out.buffer, (sym.product(out.shape[:-1]), out.shape[-1]))

    def finished(
        self, matrix: Tensor | None, epilogue: Epilogue | None, companion: Tensor | None
    ) -> Self | None:
        if matrix is None:
            return None
        out_pixel = self.out_pixel if matrix.shape[0] == 1 else matrix.strides[0]
        return replace(
            self, out=Out(matrix), out_pixel=out_pixel, epilogue=epilogue, companion=companion
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class DirectConv(_PixelsCall):
    header = "conv/direct_conv.h"

    channel_step: Size
    layout: FilterLayout
    filters: Tensor | None
    weights: Tensor | None
    block_groups: int
    bias: Tensor | None


@dataclass(frozen=True, eq=False, kw_only=True)
class Channelwise(_PixelsCall):
    header = "conv/channelwise.h"

    kind: int
    channels: Size
    columns: Size
    weights: Tensor | None
    bias: Tensor | None


@dataclass(frozen=True, eq=False, kw_only=True)
class PlanarConv(MatrixCall):
    header = "conv/planar_conv.h"

    in_: WindowsStruct
    channel_step: Size
    kind: int
    groups: Size
    channels: int
    columns: int
    weights: Tensor | None
    bias: Tensor | None
    out: Out
    out_row: Size
    epilogue: Epilogue | None = None

    def result(self) -> Tensor | None:
        return self.out.tensor if self.out.tensor.covers_buffer else None

    def finished(
        self, matrix: Tensor | None, epilogue: Epilogue | None, companion: Tensor | None
    ) -> Self | None:
        if matrix is None:
            return None
        return replace(self, out=Out(matrix), out_row=matrix.strides[0], epilogue=epilogue)
