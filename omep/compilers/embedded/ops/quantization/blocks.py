"""Operators on weights of 4 or 8 bits that have a scale for each block of values."""

from __future__ import annotations

import math

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import cast, compute, constant
from omep.compilers.embedded.ir.steps import Weights
from omep.compilers.embedded.ir.tensor import Tensor, replaced
from omep.compilers.embedded.ops.linalg.weights import before_widening, matmul_with_matrix
from omep.compilers.embedded.ops.quantization.linear import quantized
from omep.compilers.embedded.ops.quantization.unpacking import FOUR_BITS, integers_of, unpacked
from omep.compilers.embedded.ops.registry import MICROSOFT, Operation, Reads, normal_axes, operator
from omep.compilers.embedded.ops.tensor.gathering import gather
from omep.compilers.embedded.selection.nbits_gemm import BLOCK_SIZES
from omep.graph import symbolic as sym
from omep.graph.model import DType

#: The ``accuracy_level`` with which a model allows 8-bit activations.
_INT8_LEVEL = 4


def _shaped(b: Builder, x: Tensor, shape: tuple[int, ...], what: str) -> Tensor:
    """Older models store these flat."""
    if x.count != math.prod(shape):
        raise UnsupportedError(f"the size of {what} does not fit K, N and block_size")
    return b.reshape(x, shape)


def _weights_of(b: Builder, op: Operation, k: int, n: int) -> Weights:
    bits, block = op.attribute("bits", 4), op.attribute("block_size")
    if bits not in (4, 8) or block not in BLOCK_SIZES:
        raise UnsupportedError("only 4 and 8 bits in blocks of 16 to 256 are supported")
    if op.optional(4) or op.attribute("weight_prepacked", 0):
        raise UnsupportedError("g_idx and weight_prepacked are not supported")
    blocks = -(-k // block)
    values = b.dense(_shaped(b, op[1], (n * blocks * block * bits // 8,), "the weights"))
    scale, zero = _shaped(b, op[2], (n, blocks), "the scales"), op.optional(3)
    if zero is None or zero.dtype == DType.UINT8:
        # Whole zero points fit any type of scale.
        scale = before_widening(scale)
    if zero and zero.dtype == DType.UINT8:
        stored = _shaped(b, zero, (n, -(-blocks * bits // 8)), "the zero points")
        zero = unpacked(b, stored, bits, blocks)
    if zero:
        zero = _shaped(b, zero, (n, blocks), "the zero points").swapped(0, 1)
        zero = Tensor(zero.shape, cast(zero.expr, DType.FLOAT32))
    dtype = DType.UINT4 if bits == 4 else DType.UINT8
    return Weights(values, dtype, scale.swapped(0, 1), zero, block, (1, blocks * block))


@operator("MatMulNBits", reads=Reads.MEMORY, domain=MICROSOFT)
def lower_matmul_nbits(b: Builder, op: Operation) -> Tensor:
    op.require_types(DType.FLOAT32)
    a, k, n = op[0], op.attribute("K", 0), op.attribute("N", 0)
    if a.rank == 0 or min(k, n) <= 0:
        raise UnsupportedError("the input is a scalar, or the weights are empty")
    weights = _weights_of(b, op, k, n)
    b.require_equal(a.shape[-1], k, "the inner sizes")
    a = a.restrided(replaced(a.shape, -1, k), lambda strides: strides)
    # ORT ignores the level if the zero points are floats.
    has_whole_zeros = op.optional(3) is None or op[3].dtype == DType.UINT8
    may_quantize = op.attribute("accuracy_level", 0) == _INT8_LEVEL and has_whole_zeros
    result = matmul_with_matrix(b, a, weights, n, may_quantize=may_quantize)
    if (bias := op.optional(5)) is None:
        return result
    return result.map("add", _shaped(b, bias, (n,), "the bias").broadcast_to(result.shape).expr)


def _rows_of_bytes(b: Builder, op: Operation, axis: int) -> tuple[Tensor, int]:
    """The table with its last axis packed in bytes, and the bits of a value."""
    if 0 not in op.packed:
        op.require_types(DType.UINT8)
        return op[0], op.attribute("bits", 4)
    table = op.packed[0]
    *outer, last = table.shape
    if last % 2 or axis == len(outer):
        raise UnsupportedError("4-bit values are gathered only in whole bytes")
    return b.reshape(table.data, (*outer, last // 2)), 4


@operator("GatherBlockQuantized", reads=Reads.MEMORY, domain=MICROSOFT, accepts=FOUR_BITS)
def lower_gather_block_quantized(b: Builder, op: Operation) -> Tensor:
    """Only the rows that are asked for are read, so the table stays as it is stored."""
    indices, scale, block = op[1], op[2], op.attribute("block_size", 128)
    attributes = op.attribute("gather_axis", 0), op.attribute("quantize_axis", 1)
    axis, along = normal_axes(attributes, scale.rank)
    table, bits = _rows_of_bytes(b, op, axis)
    is_bytes = 0 not in op.packed
    if table.rank != scale.rank or bits not in (2, 4, 8) or block < 16 or block & block - 1:
        raise UnsupportedError("the scales' rank, bits or block_size is not supported")
    if is_bytes and (axis != 0 or along != table.rank - 1):
        raise UnsupportedError("uint8 is gathered on its first axis, and quantized on its last")
    count = table.shape[axis]
    b.require_equal(scale.shape[axis], count, "the counts of scales and of rows")

    # ORT gives zeros for an index that is out of range.
    index = cast(indices.expr, DType.INT64)
    size = constant(DType.INT64, sym.hint(count))
    is_inside = compute(
        "and", compute("less_equal", compute("neg", size), index), compute("less", index, size)
    )
    safe = b.in_memory(Tensor(indices.shape, compute("where", is_inside, index, 0)))
    is_signed = not is_bytes and op.packed[0].dtype == DType.INT4
    values = unpacked(b, gather(b, table, safe, axis), bits, is_signed=is_signed)
    zero: Tensor | None = Tensor(scale.shape, constant(DType.UINT8, 2 ** (bits - 1) * is_bytes))
    if 3 in op.packed:
        zero = integers_of(b, op, 3)
    elif stored := op.optional(3):
        zero = unpacked(b, stored, bits, scale.shape[-1])
    assert zero is not None
    scales, zeros = (gather(b, x, safe, axis) for x in (scale, zero))
    along += indices.rank - 1 if along > axis else 0
    real = quantized(b, values, scales, zeros, along, block).real
    spread = [*[None] * axis, *range(indices.rank), *[None] * (table.rank - axis - 1)]
    return (
        Tensor(indices.shape, is_inside)
        .permuted(spread)
        .broadcast_to(real.shape)
        .map("where", real.expr, 0)
    )
