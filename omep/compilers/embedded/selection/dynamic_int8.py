"""The kernels of ``precision=int8``: float matmuls and convolutions in bytes, with no calibration.

Weights are quantized when the session is made and activations in each run, both in blocks along
K, so that no row affects another.
"""

from __future__ import annotations

from dataclasses import replace

from omep.compilers.embedded.builder import Builder
from omep.compilers.embedded.ir.arithmetic import cast
from omep.compilers.embedded.ir.calls import Epilogue, Macros, Out
from omep.compilers.embedded.ir.expr import Tile
from omep.compilers.embedded.ir.steps import MatMul
from omep.compilers.embedded.ir.tensor import Tensor, empty, view
from omep.compilers.embedded.ir.windows import Conv
from omep.compilers.embedded.kernels.gemm.calls import Gemm
from omep.compilers.embedded.kernels.nbits.calls import QuantizeWeights
from omep.compilers.embedded.selection.conv_costs import GroupCosts, microseconds, winograd_tile
from omep.compilers.embedded.selection.kernel import Kernel
from omep.compilers.embedded.selection.nbits_gemm import quantized_rows
from omep.compilers.embedded.selection.packing import (
    C_FLOATS,
    as_rows,
    has_constant_matrix,
    packed_panels,
)
from omep.compilers.embedded.selection.window_rows import im2col
from omep.graph import symbolic as sym
from omep.graph.model import DType

#: Smaller sides do not repay the quantizing of each row.
_LEAST_K, _LEAST_N = 64, 48
#: Microseconds saved on a multiply-add.
_GAIN = 1e-5
_GEMM = "nbits/nbits_int8_gemm.c"


def _block(k: int) -> int:
    """The longest that wastes little on filling up the last one."""
    return next((block for block in (128, 64) if -k % block * 8 <= k), 32)


def _macros(block: int) -> Macros:
    return ("BITS", 8), ("BLOCK", block), ("HAS_ZERO", 1), ("SCALE", "f32"), ("SIGNED_B", 1)


def _quantized_weights(b: Builder, matrix: Tensor, block: int) -> Tensor:
    matrix = Tensor(matrix.shape, cast(matrix.expr, DType.FLOAT32))
    if spare := -sym.hint(matrix.shape[0]) % block:
        matrix = b.padded(matrix, [(0, spare), (0, 0)])
    floats = packed_panels(b, matrix)
    panels, k, panel = map(sym.hint, floats.shape)
    # A block of a column is its bytes, its scale and its sum.
    packed = empty(DType.UINT8, (panels, k // block, block + 8, panel))
    b.emit(QuantizeWeights(Out(packed), floats, panels * k // block, macros=_macros(block)))
    return packed


def _suits_matmul(b: Builder, step: MatMul) -> bool:
    k, n = map(sym.hint, step.b.values.shape[-2:])
    is_layer = step.target.rank == 2 and has_constant_matrix(b, step)
    return b.target.multiplies_in_int8 and is_layer and k >= _LEAST_K and n >= _LEAST_N


def _matmul(b: Builder, step: MatMul) -> None:
    block = _block(sym.hint(step.b.values.shape[0]))
    a = b.once(quantized_rows, as_rows(b, step.a, step.target), _macros(block))
    weights = b.once(_quantized_weights, step.b.values, block)
    b.emit(Gemm.packed(_GEMM, step.target, a, weights, _macros(block)))


def _suits_conv(b: Builder, step: Conv) -> bool:
    groups, columns, channels = step.counts
    return (
        b.target.multiplies_in_int8
        and b.is_constant(step.weights)
        and groups == 1
        and channels >= _LEAST_K
        and columns >= _LEAST_N
        # Without VNNI, Winograd's method saves more than bytes do.
        and (b.target.has_byte_dots or winograd_tile(b, step) is None)
    )


def _conv(b: Builder, step: Conv) -> None:
    """Each pixel is quantized once, and then copied to the windows that hold it."""
    (_, columns, channels), windows = step.counts, step.windows
    block, (*image, _) = _block(channels), windows.images.shape
    pixels = b.contiguous_along(b.reshape(windows.images, (sym.product(image), channels)), 1)
    words = b.once(quantized_rows, pixels, _macros(block))
    # Zero bytes make a block of zeros.
    rows = im2col(b, replace(windows, images=view(words.buffer, (*image, words.shape[1]))))
    a = b.contiguous_along(b.reshape(rows, (windows.pixels, rows.shape[-1])), 1)

    filters = step.weights.permuted([1, 3, 4, 2])
    filters = b.padded(filters, [(0, 0)] * 3 + [(0, -channels % block)])
    matrix = b.reshape(filters, (columns, sym.product(filters.shape[1:]))).swapped(0, 1)
    target = view(step.target.buffer, (windows.pixels, columns))
    gemm = Gemm.packed(_GEMM, target, a, _quantized_weights(b, matrix, block), _macros(block))
    if step.bias is not None:
        bias = b.dense(b.reshape(step.bias, (columns,))).broadcast_to(target.shape)
        result = Tensor(target.shape, Tile(DType.FLOAT32)).map("add", bias.expr)
        gemm = replace(gemm, epilogue=Epilogue.of(result))
    b.emit(gemm)


ROWS = (
    Kernel(
        "int8 matmul",
        MatMul,
        a=[DType.FLOAT32],
        b=C_FLOATS,
        applies=_suits_matmul,
        emit=_matmul,
        gain=lambda b, step: sym.hint(step.multiplications) * _GAIN,
    ),
    Kernel(
        "int8 conv",
        Conv,
        a=[DType.FLOAT32],
        b=[DType.FLOAT32],
        applies=_suits_conv,
        emit=_conv,
        gain=lambda b, step: (
            -0.6 * microseconds(sym.hint(GroupCosts.of(b, step).for_gains().direct()))
        ),
    ),
)
