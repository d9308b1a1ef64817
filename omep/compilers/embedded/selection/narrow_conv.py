"""The kernels for pools, and for convolutions with too few filters in a group to fill vectors."""

from __future__ import annotations

from dataclasses import replace

from omep.compilers.embedded.builder import Builder
from omep.compilers.embedded.ir.calls import Out
from omep.compilers.embedded.ir.tensor import Tensor, view
from omep.compilers.embedded.ir.windows import PLANAR, Conv, Pool, Windows, WindowStep
from omep.compilers.embedded.kernels.conv.calls import (
    DOT_PRODUCT,
    MAXIMUM,
    MOST_PLANAR_DEPTH,
    SUM,
    WEIGHTED_SUM,
    Channelwise,
    PlanarConv,
    WindowsStruct,
)
from omep.compilers.embedded.selection.conv_costs import (
    GroupCosts,
    microseconds,
    planar_cycles,
    transposing_cycles,
    winograd_tile,
)
from omep.compilers.embedded.selection.kernel import Kernel
from omep.graph import symbolic as sym
from omep.graph.model import DType

_FLOAT32 = [DType.FLOAT32]
_POOL_KINDS = {"add": SUM, "max": MAXIMUM}
#: The planar kernel reads all of a group's weights for each register tile.
_MOST_PLANAR_WEIGHTS = 8192
#: How far its windows may reach down and across, since a block's copy holds all that they span.
_TALLEST_SPAN, _WIDEST_SPAN = 64, 4096


def channels_last(b: Builder, windows: Windows) -> Windows:
    """Over images that are contiguous along their channels."""
    if windows.images.has_unit_stride(3):
        return windows
    return replace(windows, images=b.dense(windows.images))


def _channelwise(
    b: Builder,
    step: WindowStep,
    kind: int,
    weights: Tensor | None = None,
    bias: Tensor | None = None,
) -> None:
    windows, columns = channels_last(b, step.windows), step.target.shape[3]
    b.emit(
        Channelwise(
            in_=WindowsStruct.of(windows),
            kind=kind,
            channels=windows.images.shape[3],
            columns=columns,
            weights=weights and b.dense(weights),
            bias=bias and b.dense(bias),
            out=Out(step.target),
            out_pixel=columns,
        )
    )


def _depthwise(b: Builder, step: Conv) -> None:
    _channelwise(b, step, WEIGHTED_SUM, step.weights.permuted([3, 4, 0]), step.bias)


def _dot_products(b: Builder, step: Conv) -> None:
    _channelwise(b, step, DOT_PRODUCT, step.weights.permuted([1, 3, 4, 2]), step.bias)


def _channelwise_gain(b: Builder, step: WindowStep, passes: int = 1) -> float:
    channels = sym.hint(step.windows.images.shape[3])
    # A short row, and a short vector, cost as much as whole ones.
    *rows, width = step.windows.for_gains().positions
    vectors = sym.hint(sym.product(rows) * sym.ceildiv(width, 8) * 8) * -(
        -channels // b.target.lanes
    )
    per_tap = 0.7 if channels >= b.target.lanes else 1.5
    cycles = passes * vectors * (step.windows.taps * per_tap + 3)
    return -microseconds(cycles + transposing_cycles(step))


def _prefers_dot_products(b: Builder, step: Conv) -> bool:
    (groups, columns, channels), lanes = step.counts, b.target.lanes
    if groups > 1 or columns * 2 >= lanes:
        return False
    costs, chosen = GroupCosts.of(b, step).typical(), winograd_tile(b, step)
    cycles = costs.winograd(chosen[0]) if chosen else costs.direct()
    each = columns * (step.windows.taps * -(-channels // lanes) * 0.8 + 4)
    return each * sym.hint(costs.windows.pixels) < sym.hint(cycles)


def suits_planar(b: Builder, step: WindowStep) -> bool:
    """Whether the planar kernel can run it."""
    (_, columns, channels), windows = step.counts, step.windows
    return (
        step.target.dtype == DType.FLOAT32
        and channels * windows.taps <= min(MOST_PLANAR_DEPTH, _MOST_PLANAR_WEIGHTS // columns)
        and windows.y.span <= _TALLEST_SPAN
        and windows.x.span <= _WIDEST_SPAN
    )


def _planar(b: Builder, step: Conv | Pool) -> None:
    planes = step.windows.images
    planes = b.in_memory(planes) if step.windows.has_planar_images else b.dense(planes, PLANAR)
    windows = replace(step.windows, images=planes)
    (_, columns, channels), (images, height, width, filters) = step.counts, step.target.shape
    b.emit(
        PlanarConv(
            in_=WindowsStruct.of(windows),
            channel_step=windows.images.strides[3],
            kind=_POOL_KINDS[step.op] if isinstance(step, Pool) else WEIGHTED_SUM,
            groups=sym.floordiv(filters, columns),
            channels=channels,
            columns=columns,
            weights=b.dense(step.weights.permuted([0, 2, 3, 4, 1]))
            if isinstance(step, Conv)
            else None,
            bias=b.dense(step.bias) if isinstance(step, Conv) and step.bias else None,
            out=Out(view(step.target.buffer, (images * filters, height * width))),
            out_row=height * width,
        )
    )


ROWS = (
    Kernel(
        "planar_conv",
        Conv,
        a=_FLOAT32,
        b=_FLOAT32,
        applies=lambda b, step: step.is_planar,
        emit=_planar,
        gain=lambda b, step: -microseconds(planar_cycles(b, step)),
    ),
    Kernel(
        "planar_conv, pool",
        Pool,
        a=_FLOAT32,
        b=_FLOAT32,
        applies=lambda b, step: step.is_planar,
        emit=_planar,
        gain=lambda b, step: -microseconds(planar_cycles(b, step)),
    ),
    Kernel(
        "channelwise, pool",
        Pool,
        a=_FLOAT32,
        b=_FLOAT32,
        emit=lambda b, step: _channelwise(b, step, _POOL_KINDS[step.op]),
        gain=_channelwise_gain,
    ),
    Kernel(
        "channelwise, depthwise",
        Conv,
        a=_FLOAT32,
        b=_FLOAT32,
        applies=lambda b, step: step.is_depthwise and step.counts[0] > 1,
        emit=_depthwise,
        gain=_channelwise_gain,
    ),
    Kernel(
        "channelwise, few filters",
        Conv,
        a=_FLOAT32,
        b=_FLOAT32,
        applies=_prefers_dot_products,
        emit=_dot_products,
        gain=lambda b, step: _channelwise_gain(b, step, passes=step.counts[1]),
    ),
)
