"""The kernels for matmuls of float32 with block-quantized weights, which stay narrow in memory."""

from __future__ import annotations

from omep.compilers.embedded.builder import Builder
from omep.compilers.embedded.ir.arithmetic import cast
from omep.compilers.embedded.ir.calls import Macros, Out
from omep.compilers.embedded.ir.steps import MatMul, Weights
from omep.compilers.embedded.ir.tensor import Tensor, empty
from omep.compilers.embedded.kernels.gemm.calls import Gemm
from omep.compilers.embedded.kernels.nbits.calls import PackBlocks, QuantizeRows
from omep.compilers.embedded.selection.kernel import Kernel
from omep.compilers.embedded.selection.packing import C_FLOATS, as_rows
from omep.graph import symbolic as sym
from omep.graph.model import DType
from omep.graph.symbolic import Size

BLOCK_SIZES = (16, 32, 64, 128, 256)
_FORMATS = (DType.UINT4, DType.INT4, DType.UINT8, DType.INT8)
#: Microseconds for a multiply-add: saved, or lost where no instruction multiplies bytes.
_GAIN, _LOSS = 2e-6, 3e-5


def _macros(weights: Weights) -> Macros:
    assert weights.scale is not None
    return (
        ("BITS", weights.format.bits),
        ("BLOCK", weights.block),
        ("HAS_ZERO", int(weights.zero is not None)),
        ("SCALE", C_FLOATS[weights.scale.dtype]),
    )


def _packed(b: Builder, weights: Weights, k: Size) -> Tensor:
    """As ``kernels/nbits/layout.h`` describes."""
    scale, zero, bits = weights.scale, weights.zero, weights.format.bits
    assert scale is not None
    (blocks, n), is_signed = scale.shape, weights.format in (DType.INT4, DType.INT8)
    if zero is not None:
        unsigned = zero.map("add", 2 ** (bits - 1)) if is_signed else zero
        zero = b.dense(Tensor(zero.shape, cast(unsigned.expr, scale.dtype)).swapped(0, 1))
    step = (weights.block * bits + scale.dtype.bits * (2 if zero else 1)) // 8
    packed = empty(DType.UINT8, (sym.ceildiv(n, b.target.panel), blocks, step, b.target.panel))
    scales = b.dense(scale.swapped(0, 1))
    values = weights.values, *weights.strides, is_signed
    b.emit(PackBlocks(Out(packed), k, n, *values, scales, zero, macros=_macros(weights)))
    return packed


def quantized_rows(b: Builder, a: Tensor, macros: Macros) -> Tensor:
    """A matrix with contiguous rows as words of ``activation_block``."""
    (m, k), block = a.shape, dict(macros)["BLOCK"]
    assert isinstance(block, int)
    # A block is its bytes, its scale and its sum.
    rows = empty(DType.INT32, (m, sym.ceildiv(k, block) * (block // 4 + 2)))
    b.emit(QuantizeRows(Out(rows), m, k, a, a.strides[0], macros=macros))
    return rows


def _in_int8(b: Builder, step: MatMul) -> None:
    macros, packed = _macros(step.b), b.once(_packed, step.b, step.a.shape[-1])
    a = b.once(quantized_rows, as_rows(b, step.a, step.target), macros)
    b.emit(Gemm.packed("nbits/nbits_int8_gemm.c", step.target, a, packed, macros))


def _in_float32(b: Builder, step: MatMul) -> None:
    a, packed = as_rows(b, step.a, step.target), b.once(_packed, step.b, step.a.shape[-1])
    if (spare := packed.shape[1] * step.b.block - a.shape[1]) != 0:
        a = b.padded(a, [(0, 0), (0, spare)])
    b.emit(Gemm.packed("nbits/nbits_f32_gemm.c", step.target, a, packed, _macros(step.b)))


ROWS = (
    Kernel(
        "nbits_int8_gemm",
        MatMul,
        a=[DType.FLOAT32],
        b=_FORMATS,
        applies=lambda b, step: step.may_quantize or b.target.multiplies_in_int8,
        emit=_in_int8,
        gain=lambda b, step: (
            sym.hint(step.multiplications) * (_GAIN if b.target.multiplies_bytes else -_LOSS)
        ),
    ),
    Kernel(
        "nbits_f32_gemm",
        MatMul,
        a=[DType.FLOAT32],
        b=_FORMATS,
        emit=_in_float32,
        gain=lambda b, step: sym.hint(step.multiplications) * _GAIN / 2,
    ),
)
