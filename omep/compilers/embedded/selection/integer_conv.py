"""The kernels for convolutions of bytes, summed in int32."""

from __future__ import annotations

from dataclasses import replace

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import cast, compute, constant
from omep.compilers.embedded.ir.calls import Out
from omep.compilers.embedded.ir.steps import Weights
from omep.compilers.embedded.ir.tensor import Tensor, empty, view
from omep.compilers.embedded.ir.windows import Conv
from omep.compilers.embedded.kernels.conv.calls import WindowsStruct
from omep.compilers.embedded.kernels.qconv.calls import (
    DEPTHWISE_CHUNK,
    MOST_DEPTHWISE_SPAN,
    IntegerDepthwise,
)
from omep.compilers.embedded.selection import integer_gemm
from omep.compilers.embedded.selection.integer_gemm import ConvMatMul, gain_of, retyped
from omep.compilers.embedded.selection.kernel import Kernel
from omep.compilers.embedded.selection.packing import joined_in_words
from omep.graph import symbolic as sym
from omep.graph.model import DType

_BYTES = (DType.UINT8, DType.INT8)
#: Microseconds saved on a multiply-add.
_GAIN = 3e-7
_NO_ZERO = Tensor((), constant(DType.INT32, 0))


def _depth(step: Conv) -> int:
    return sym.hint(sym.product(step.weights.shape[2:]))


def _gain(b: Builder, step: Conv) -> float:
    return gain_of(b, step.target.count * _depth(step))


def _as_matmul(b: Builder, step: Conv) -> None:
    (_, columns, _), windows = step.counts, step.windows
    values = b.reshape(step.weights.permuted([1, 3, 4, 2]), (columns, _depth(step))).swapped(0, 1)
    zeros = step.weights_zero and step.weights_zero.permuted([None, 0])
    target = view(step.target.buffer, (windows.pixels, columns))
    weights, zero = (
        Weights(values, values.dtype, zero=zeros),
        (step.zero or _NO_ZERO).permuted([None] * 4),
    )
    matmul = ConvMatMul(target, windows.images, weights, zero, windows=windows, bias=step.bias)
    next(row for row in integer_gemm.ROWS if row.fits(b, matmul)).emit(b, matmul)


def _depthwise_bits(b: Builder, step: Conv) -> int:
    """Weights that have a zero point do not fit a byte without it."""
    zero = (step.weights_zero or _NO_ZERO).expr
    is_centred = retyped(step.weights, zero, DType.INT8)[1] is _NO_ZERO.expr
    return 8 if b.target.has_byte_dots and is_centred else 16


def _suits_depthwise(b: Builder, step: Conv) -> bool:
    words = -(-step.windows.y.taps * _depthwise_bits(b, step) // 32)
    return step.is_depthwise and words * step.windows.x.span <= MOST_DEPTHWISE_SPAN


def _depthwise(b: Builder, step: Conv) -> None:
    channels, windows, bits = step.counts[0], step.windows, _depthwise_bits(b, step)
    images, zero, spare = (
        b.dense(windows.images),
        step.zero or _NO_ZERO,
        -channels % DEPTHWISE_CHUNK,
    )
    dtype = DType.INT8 if bits == 8 and b.target.has_arm_dots else DType.UINT8
    weights = _centred_weights(b, step).permuted([3, 4, 0])
    _, flipped_zero = retyped(images, zero.permuted([None]).expr, dtype)
    offsets = compute("mul", flipped_zero, b.reduce("add", weights, [0, 1]).permuted([2]).expr)
    start = Tensor((channels,), compute("sub", (step.bias or _NO_ZERO).expr, offsets))
    filled = b.padded(weights, [(0, -windows.y.taps % (32 // bits)), (0, 0), (0, spare)])
    b.emit(
        IntegerDepthwise(
            macros=(("BITS", bits), ("TAPS_Y", windows.y.taps), ("TAPS_X", windows.x.taps)),
            in_=WindowsStruct.of(replace(windows, images=images)),
            channels=channels,
            flip=128 * (images.dtype != dtype),
            zero=b.in_memory(zero),
            weights=b.dense(joined_in_words(filled, bits).swapped(0, 1)),
            start=b.padded(start, [(0, spare)]),
            out=Out(view(step.target.buffer, (windows.pixels, channels))),
        )
    )


def _centred(values: Tensor, zero: Tensor) -> Tensor:
    wide = Tensor(values.shape, cast(values.expr, DType.INT32))
    return wide.map("sub", zero.broadcast_to(values.shape).expr)


def _centred_weights(b: Builder, step: Conv) -> Tensor:
    groups, columns, _ = step.counts
    zeros = (step.weights_zero or _NO_ZERO).broadcast_to((groups * columns,))
    return _centred(step.weights, b.reshape(zeros, (groups, columns, 1, 1, 1)))


def _in_float32(b: Builder, step: Conv) -> None:
    """Small whole numbers are exact there."""
    images, weights = (
        Tensor(x.shape, cast(x.expr, DType.FLOAT32))
        for x in (_centred(step.windows.images, step.zero or _NO_ZERO), _centred_weights(b, step))
    )
    sums = empty(DType.FLOAT32, step.target.shape, step.target.memory_order())
    b.emit(Conv(sums, replace(step.windows, images=images), weights))
    whole = Tensor(sums.shape, cast(sums.expr, DType.INT32))
    b.store(
        step.target,
        whole.map("add", step.bias.broadcast_to(whole.shape).expr) if step.bias else whole,
    )


def _float32_gain(b: Builder, step: Conv) -> float:
    if _depth(step) * 255**2 > 2**24:
        raise UnsupportedError("grouped sums of so many terms would not be exact in float32")
    # ORT runs a ConvInteger group by group, with an im2col and a GEMM for each.
    return sym.hint(step.target.count) * _depth(step) * _GAIN


ROWS = (
    Kernel(
        "as a matmul",
        Conv,
        a=_BYTES,
        b=_BYTES,
        applies=lambda b, step: step.counts[0] == 1,
        emit=_as_matmul,
        gain=_gain,
    ),
    Kernel(
        "integer_depthwise",
        Conv,
        a=_BYTES,
        b=_BYTES,
        applies=_suits_depthwise,
        emit=_depthwise,
        gain=_gain,
    ),
    Kernel("grouped, in float32", Conv, a=_BYTES, b=_BYTES, emit=_in_float32, gain=_float32_gain),
)
