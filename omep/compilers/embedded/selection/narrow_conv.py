"""The kernels for pools, and for convolutions with too few filters in a group to fill vectors."""

from __future__ import annotations

import functools
from dataclasses import replace

from omep.compilers.embedded.builder import Builder
from omep.compilers.embedded.ir.arithmetic import compute, constant
from omep.compilers.embedded.ir.calls import Out
from omep.compilers.embedded.ir.tensor import Shape, Tensor
from omep.compilers.embedded.ir.windows import PLANAR, Conv, Pool, Windows, WindowStep
from omep.compilers.embedded.kernels.conv.calls import (
    DOT_PRODUCT,
    MAXIMUM,
    SUM,
    WEIGHTED_SUM,
    Channelwise,
    WindowsStruct,
)
from omep.compilers.embedded.selection.conv_costs import (
    GroupCosts,
    microseconds,
    transposing_cycles,
    winograd_tile,
)
from omep.compilers.embedded.selection.kernel import Kernel
from omep.graph import symbolic as sym
from omep.graph.model import DType

_FLOAT32 = [DType.FLOAT32]
_POOL_KINDS = {"add": SUM, "max": MAXIMUM}
_MOST_PLANES = 4
#: The taps of a row are written out one by one.
_WIDEST = 15
_LOWEST = -3.4028234663852886e38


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
    _channelwise(b, step, WEIGHTED_SUM, step.weights.arranged([3, 4, 0]), step.bias)


def _dot_products(b: Builder, step: Conv) -> None:
    _channelwise(b, step, DOT_PRODUCT, step.weights.arranged([1, 3, 4, 2]), step.bias)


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
    """Whether the result may well be planar, with the vectors running along its rows."""
    windows = step.windows
    is_narrow = sym.highest(windows.images.shape[3]) <= _MOST_PLANES and windows.x.taps <= _WIDEST
    is_by_channel = not isinstance(step, Conv) or step.is_depthwise
    return is_by_channel and is_narrow and windows.has_planar_images


def _planar(b: Builder, step: Conv | Pool) -> None:
    is_maximum = isinstance(step, Pool) and step.op == "max"
    fill = Tensor((), constant(DType.FLOAT32, _LOWEST if is_maximum else 0))
    images = b.padded(step.windows.images, step.windows.padding(), fill, PLANAR)
    y, x, op = step.windows.y, step.windows.x, "max" if is_maximum else "add"
    shape = (*step.target.shape, y.taps)

    def strides(old: Shape) -> Shape:
        return old[0], old[1] * y.stride, old[2] * x.stride, old[3], old[1] * y.dilation

    terms = []
    for tap in range(x.taps):
        start = 0, sym.maximum(-y.pad, 0), sym.maximum(-x.pad, 0) + tap * x.dilation, 0
        term = images.restrided(shape, strides, start).expr
        if isinstance(step, Conv):
            column = b.in_memory(step.weights).sliced(4, tap, 1).arranged([None, None, None, 0, 3])
            term = compute("mul", term, column.expr)
        if is_maximum:
            term = compute("where", compute("less", _LOWEST, term), term, _LOWEST)
        terms.append(term)
    rows = Tensor(shape, functools.reduce(functools.partial(compute, op), terms))
    result = (rows.reduced(op, 4) if y.taps > 1 else rows).arranged(range(4))
    if isinstance(step, Conv) and step.bias:
        result = result.map("add", step.bias.broadcast_to(result.shape).expr)
    b.store(step.target, result)


def _planar_gain(b: Builder, step: WindowStep) -> float:
    windows = step.windows
    per_tap = 1.5 / b.target.lanes if windows.x.stride == 1 else 0.7
    results = sym.hint(windows.for_gains().pixels * windows.images.shape[3])
    return -microseconds(results * (windows.taps * per_tap + 0.5))


ROWS = (
    Kernel(
        "planar_conv",
        Conv,
        a=_FLOAT32,
        b=_FLOAT32,
        applies=suits_planar,
        emit=_planar,
        gain=_planar_gain,
    ),
    Kernel(
        "planar_conv, pool",
        Pool,
        a=_FLOAT32,
        b=_FLOAT32,
        applies=suits_planar,
        emit=_planar,
        gain=_planar_gain,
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
