"""The kernels for convolutions of bytes, summed in int32."""

from __future__ import annotations

from dataclasses import replace

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import cast, constant
from omep.compilers.embedded.ir.steps import MatMul, Weights
from omep.compilers.embedded.ir.tensor import Tensor, empty, view
from omep.compilers.embedded.ir.windows import Conv, Windows
from omep.compilers.embedded.selection.kernel import Kernel
from omep.graph import symbolic as sym
from omep.graph.model import DType

_BYTES = (DType.UINT8, DType.INT8)
#: Microseconds for a multiply-add: saved where there is an instruction for it, else lost.
_GAIN, _LOSS = 3e-7, 3e-5
_NO_ZERO = Tensor((), constant(DType.INT32, 0))


def _depth(step: Conv) -> int:
    return sym.hint(sym.product(step.weights.shape[2:]))


def im2col(b: Builder, windows: Windows, fill: Tensor | None = None) -> Tensor:
    """Each window as a row, by tap and then by channel. Padding is the fill, or zero."""
    channels = windows.images.shape[3]
    windows = windows.over_padded(b.padded(windows.images, windows.padding(), fill))
    y, x = windows.y, windows.x
    taps = windows.images.restrided(
        (*windows.positions, y.taps, x.taps, channels),
        lambda s: (
            s[0],
            s[1] * y.stride,
            s[2] * x.stride,
            s[1] * y.dilation,
            s[2] * x.dilation,
            s[3],
        ),
        (0, -y.pad, -x.pad, 0),
    )
    return b.reshape(taps, (*windows.positions, windows.taps * channels))


def _im2col(b: Builder, step: Conv) -> None:
    """Copies each window into a row, and leaves the rest to a matmul."""
    (_, columns, _), windows, zero = step.counts, step.windows, step.zero or _NO_ZERO
    fill = Tensor((), cast(zero.expr, windows.images.dtype))
    rows = im2col(b, windows, fill)
    values = b.reshape(step.weights.permuted([1, 3, 4, 2]), (columns, _depth(step))).swapped(0, 1)
    zeros = step.weights_zero and step.weights_zero.permuted([None, 0])
    target = view(step.target.buffer, (windows.pixels, columns))
    weights = Weights(values, values.dtype, zero=zeros)
    b.emit(MatMul(target, rows, weights, zero.permuted([None] * 4)))


def _im2col_gain(b: Builder, step: Conv) -> float:
    return sym.hint(step.target.count) * _depth(step) * (_GAIN if b.target.has_avx2 else -_LOSS)


def _centred(values: Tensor, zero: Tensor) -> Tensor:
    wide = Tensor(values.shape, cast(values.expr, DType.INT32))
    centred = wide.map("sub", zero.broadcast_to(values.shape).expr)
    return Tensor(values.shape, cast(centred.expr, DType.FLOAT32))


def _in_float32(b: Builder, step: Conv) -> None:
    """Small whole numbers are exact there."""
    groups, columns, _ = step.counts
    zeros = (step.weights_zero or _NO_ZERO).broadcast_to((groups * columns,))
    weights = _centred(step.weights, b.reshape(zeros, (groups, columns, 1, 1, 1)))
    windows = replace(step.windows, images=_centred(step.windows.images, step.zero or _NO_ZERO))
    sums = empty(DType.FLOAT32, step.target.shape, step.target.memory_order())
    b.emit(Conv(sums, windows, weights))
    b.store(step.target, Tensor(sums.shape, cast(sums.expr, DType.INT32)))


def _float32_gain(b: Builder, step: Conv) -> float:
    if _depth(step) * 255**2 > 2**24:
        raise UnsupportedError("grouped sums of so many terms would not be exact in float32")
    # ORT runs a ConvInteger group by group, with an im2col and a GEMM for each.
    return sym.hint(step.target.count) * _depth(step) * _GAIN


ROWS = (
    Kernel(
        "im2col",
        Conv,
        a=_BYTES,
        b=_BYTES,
        applies=lambda b, step: step.counts[0] == 1,
        emit=_im2col,
        gain=_im2col_gain,
    ),
    Kernel("grouped, in float32", Conv, a=_BYTES, b=_BYTES, emit=_in_float32, gain=_float32_gain),
)
