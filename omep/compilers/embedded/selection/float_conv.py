"""The convolution kernels whose vectors run along the filters: direct, Winograd's, and bf16."""

from __future__ import annotations

import enum
import math
from dataclasses import replace

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.calls import Epilogue, Out
from omep.compilers.embedded.ir.expr import Tile, loads
from omep.compilers.embedded.ir.tensor import Tensor, empty, view
from omep.compilers.embedded.ir.windows import CHANNELS_LAST, PLANAR, Conv
from omep.compilers.embedded.kernels.conv.calls import (
    MOST_CHUNK,
    MOST_OFFSETS,
    MOST_TAPS,
    DirectConv,
    FilterLayout,
    PackFilters,
    WindowsStruct,
)
from omep.compilers.embedded.kernels.winograd.calls import TransformFilters, WeighChannels, Winograd
from omep.compilers.embedded.selection.conv_costs import (
    FEW_CHANNELS,
    GroupCosts,
    microseconds,
    padding_cycles,
    transposing_cycles,
    turning_back_cycles,
    winograd_tile,
)
from omep.compilers.embedded.selection.float_gemm import bf16_bits, bf16_gemm
from omep.compilers.embedded.selection.kernel import Kernel
from omep.compilers.embedded.selection.narrow_conv import channels_last
from omep.compilers.embedded.selection.packing import rows_of_words
from omep.compilers.embedded.selection.window_rows import (
    can_read_in_place,
    im2col,
    over_windows,
    padded_windows,
)
from omep.graph import symbolic as sym
from omep.graph.model import DType

#: Weights of a run that are this many would leave the cache between their packing and their use.
_MANY_WEIGHTS = 2**16
#: Taps times channels of a chunk: a register tile's inputs stay in the L1 cache.
_CHUNK_DEPTH = 576
#: The time in bf16 beside the direct kernel's: half the multiplications, and the rounding.
_BF16_TIME = 0.6
_LEAST_BF16_CHANNELS, _LEAST_BF16_COLUMNS = 16, 32
_FLOAT32 = [DType.FLOAT32]


class _Reading(enum.Enum):
    """How the direct kernel reads a window. Few channels are padded first, to spare the checks."""

    BY_PIXEL = enum.auto()
    #: Each channel of each tap is an offset of its own.
    BY_PLANE = enum.auto()
    #: The taps of a row lie side by side, and count as the channels of one.
    BY_ROW = enum.auto()


def _reading(step: Conv) -> _Reading:
    (groups, _, channels), windows = step.counts, step.windows
    is_pointwise = windows.taps == 1 and windows.images.has_unit_stride(3)
    if groups > 1 or channels >= FEW_CHANNELS or is_pointwise:
        return _Reading.BY_PIXEL
    if channels > 1 and windows.has_planar_images and windows.taps * channels <= MOST_OFFSETS:
        return _Reading.BY_PLANE
    return _Reading.BY_ROW if windows.x.dilation == 1 else _Reading.BY_PIXEL


def _with_readable_images(b: Builder, step: Conv) -> Conv:
    windows, reading = step.windows, _reading(step)
    if reading == _Reading.BY_PIXEL:
        return replace(step, windows=channels_last(b, windows))
    order = PLANAR if reading == _Reading.BY_PLANE else CHANNELS_LAST
    windows = windows.over_padded(b.padded(windows.images, windows.padding(), order=order))
    if reading == _Reading.BY_PLANE:
        return replace(step, windows=windows)
    _, columns, channels = step.counts
    shape = (1, columns, windows.x.taps * channels, windows.y.taps, 1)
    weights = b.reshape(step.weights.permuted([0, 1, 4, 2, 3]), shape)
    return replace(step, windows=replace(windows, x=replace(windows.x, taps=1)), weights=weights)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _layout(b: Builder, groups: int, taps: int, channels: int, columns: int) -> FilterLayout:
    chunks = -(-channels * taps // _CHUNK_DEPTH)
    chunk = min(_round_up(-(-channels // chunks), 16), channels)
    vectors, usual = -(-columns // b.target.lanes), b.target.tile_vectors
    if vectors > 3:
        # A last panel of a single vector would be slow.
        vectors = next((v for v in (usual, 5 - usual) if vectors % v != 1), usual)
    return FilterLayout(groups, taps, channels, columns, chunk, vectors)


def _block_groups(b: Builder, layout: FilterLayout) -> int:
    """As many groups as fill a few cache lines, and whole vectors."""
    unit = b.target.lanes // math.gcd(layout.columns, b.target.lanes)
    groups = min(_round_up(-(-64 // layout.columns), unit), layout.groups)
    fits = layout.chunk == layout.channels and groups * layout.chunk <= MOST_CHUNK
    return groups if fits else 1


def _direct_call(b: Builder, step: Conv, may_pack_late: bool) -> DirectConv:
    step = _with_readable_images(b, step)
    (groups, columns, channels), windows = step.counts, step.windows
    layout = _layout(b, groups, windows.taps, channels, columns)
    padded, block_groups = _round_up(columns, b.target.lanes), _block_groups(b, layout)
    weights, bias = b.dense(step.weights), step.bias and b.reshape(step.bias, (groups, columns))
    is_late = not b.is_constant(weights) and sym.hint(weights.count) >= _MANY_WEIGHTS
    packed = None
    if not (is_late and may_pack_late and block_groups == 1):
        packed = empty(weights.dtype, (groups, windows.taps, channels, padded))
        b.emit(PackFilters(layout, weights, Out(packed)))
    return DirectConv(
        in_=WindowsStruct.of(windows),
        channel_step=1 if windows.images.has_unit_stride(3) else windows.images.strides[3],
        layout=layout,
        filters=packed,
        weights=None if packed else weights,
        block_groups=block_groups,
        bias=bias and b.padded(bias, [(0, 0), (0, padded - columns)]),
        out=Out(step.target),
        out_pixel=groups * columns,
        # An epilogue takes whole vectors from the start of a row.
        can_finish=block_groups == groups or block_groups * columns % b.target.lanes == 0,
    )


def _winograd(b: Builder, step: Conv) -> None:
    direct, chosen = _direct_call(b, step, may_pack_late=False), winograd_tile(b, step)
    assert direct.filters is not None
    assert chosen is not None
    (points, pays), layout, packed = chosen, direct.layout, direct.filters
    transformed = empty(packed.dtype, (*points, *packed.shape[2:]))
    new_layout = _layout(b, math.prod(points), 1, layout.channels, layout.columns)
    taps = step.windows.y.taps, step.windows.x.taps
    b.emit(TransformFilters(*points, *taps, layout, packed, new_layout, Out(transformed)))
    scales = empty(packed.dtype, (_round_up(layout.channels, b.target.lanes),))
    are_mixed = empty(DType.INT32, ())
    b.emit(WeighChannels(layout, packed, Out(scales), Out(are_mixed)))
    b.emit(Winograd(direct, pays, *points, new_layout, transformed, scales, are_mixed))


def _gain(b: Builder, step: Conv) -> float:
    (groups, columns, channels), reading = step.counts, _reading(step)
    costs = GroupCosts.of(b, step).for_gains()
    windows = costs.windows
    if reading == _Reading.BY_ROW:
        merged = replace(windows, x=replace(windows.x, taps=1))
        costs = replace(costs, windows=merged, channels=channels * windows.x.taps)
    if costs.windows.taps > MOST_TAPS and reading != _Reading.BY_PLANE:
        raise UnsupportedError(f"the kernel has more than {MOST_TAPS} taps")
    # Padding that is stored is multiplied too.
    all_taps = costs.gemm(costs.windows.pixels, costs.windows.taps)
    cycles: float = groups * sym.hint(costs.direct() if reading == _Reading.BY_PIXEL else all_taps)
    if chosen := winograd_tile(b, step):
        cycles = min(cycles, sym.hint(costs.winograd(chosen[0])))
    if reading == _Reading.BY_PIXEL:
        cycles += transposing_cycles(step)
    else:
        cycles += padding_cycles(step) + turning_back_cycles(step)
    if columns <= b.target.lanes:
        # With one vector of filters, each multiplication waits for a load.
        cycles *= 1.3
    if not costs.has_constant_weights:
        cycles += sym.hint(step.weights.count) * 0.5
    if columns % b.target.lanes:
        cycles += sym.hint(windows.pixels) * groups * 6
    return -microseconds(cycles)


def _may_round_to_bf16(b: Builder, step: Conv) -> bool:
    """Where the multiplications that it saves clearly outweigh rounding the images."""
    (groups, columns, channels), costs = step.counts, GroupCosts.of(b, step).typical()
    is_wide = groups == 1 and channels >= _LEAST_BF16_CHANNELS and columns >= _LEAST_BF16_COLUMNS
    is_float = all(load.dtype.is_float for load in loads(step.weights.expr))
    if not (b.target.multiplies_in_bf16 and is_wide and is_float and costs.has_constant_weights):
        return False
    chosen = None if b.target.uses_amx else winograd_tile(b, step)
    return not chosen or sym.hint(costs.winograd(chosen[0])) > _BF16_TIME * sym.hint(costs.direct())


def _in_bf16(b: Builder, step: Conv) -> None:
    (_, columns, channels), windows = step.counts, step.windows
    windows = replace(windows, images=bf16_bits(windows.images))
    filters = b.reshape(step.weights.permuted([1, 3, 4, 2]), (columns, windows.taps * channels))
    target = view(step.target.buffer, (windows.pixels, columns))
    # What fills up the last step of a gathered window may be a NaN, which weights of 0 keep.
    is_whole = channels * 2 % b.target.step_bytes == 0
    if is_whole and not windows.is_pointwise and can_read_in_place(b, windows):
        padded = padded_windows(b, windows)
        gemm = over_windows(b, bf16_gemm(b, target, padded.images, filters.swapped(0, 1)), padded)
    else:
        gemm = bf16_gemm(b, target, rows_of_words(b, im2col(b, windows)), filters.swapped(0, 1))
    if step.bias is not None:
        bias = b.dense(step.bias).broadcast_to(target.shape)
        result = Tensor(target.shape, Tile(DType.FLOAT32)).map("add", bias.expr)
        gemm = replace(gemm, epilogue=Epilogue.of(result))
    b.emit(gemm)


def _bf16_gain(b: Builder, step: Conv) -> float:
    cycles = _BF16_TIME * sym.hint(GroupCosts.of(b, step).for_gains().direct())
    return -microseconds(cycles + transposing_cycles(step))


ROWS = (
    Kernel(
        "bf16_gemm over windows",
        Conv,
        a=_FLOAT32,
        b=_FLOAT32,
        applies=_may_round_to_bf16,
        emit=_in_bf16,
        gain=_bf16_gain,
    ),
    Kernel(
        "winograd",
        Conv,
        a=_FLOAT32,
        b=_FLOAT32,
        applies=lambda b, step: winograd_tile(b, step) is not None,
        emit=_winograd,
        gain=_gain,
    ),
    Kernel(
        "direct_conv",
        Conv,
        a=_FLOAT32,
        b=_FLOAT32,
        emit=lambda b, step: b.emit(_direct_call(b, step, may_pack_late=True)),
        gain=_gain,
    ),
)
