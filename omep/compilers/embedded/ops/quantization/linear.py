"""Quantization to and from integers, and the products that take integers."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from omep.compilers.embedded.builder import TIE, Builder, UnsupportedError, storing_cost
from omep.compilers.embedded.ir.arithmetic import cast, compute, constant, nearest_plus, widened
from omep.compilers.embedded.ir.expr import Compute, Const, Expr, loads
from omep.compilers.embedded.ir.steps import Weights
from omep.compilers.embedded.ir.tensor import Tensor, position, replaced
from omep.compilers.embedded.ops.linalg.matmul import matmul, with_vectors_as_matrices
from omep.compilers.embedded.ops.linalg.quantized import BYTES, Quantized, integer_matmul
from omep.compilers.embedded.ops.linalg.weights import before_widening
from omep.compilers.embedded.ops.quantization.unpacking import FOUR_BITS, integers_of
from omep.compilers.embedded.ops.registry import Operation, Reads, normal_axes, operator
from omep.compilers.embedded.selection.nbits_gemm import BLOCK_SIZES
from omep.graph import symbolic as sym
from omep.graph.model import DType

_INTEGERS = (*BYTES, DType.UINT16, DType.INT16)

#: Shorter rows would spend their time combining lanes, so their range is found in blocks.
_SHORT_ROW, _BLOCK, _MOST_BLOCKS = 192, 4096, 256


def spread(b: Builder, x: Tensor, parameter: Tensor, axis: int, block: int = 0) -> Expr:
    """A scale or a zero point over ``x``: one for all, one along the axis, or one for a block."""
    if parameter.count == 1 and not block:
        return b.reshape(parameter, ()).broadcast_to(x.shape).expr
    (axis,) = normal_axes([axis], x.rank)
    if parameter.rank != (x.rank if block else 1):
        raise UnsupportedError("the rank of a scale or a zero point does not fit")
    if not block:
        b.require_equal(parameter.shape[0], x.shape[axis], "the counts of scales and of slices")
        return parameter.permuted([0 if a == axis else None for a in range(x.rank)]).expr
    blocks = sym.ceildiv(x.shape[axis], block)
    for have, want in zip(parameter.shape, replaced(x.shape, axis, blocks), strict=True):
        b.require_equal(have, want, "the counts of scales and of blocks")
    repeated = parameter.permuted([*range(axis + 1), None, *range(axis + 1, x.rank)])
    repeated = repeated.broadcast_to(replaced(repeated.shape, axis + 1, block))
    return b.reshape(repeated, replaced(x.shape, axis, blocks * block)).expr


def quantized(
    b: Builder, x: Tensor, scale: Tensor | None, zero: Tensor | None, axis: int, block: int = 0
) -> Quantized:
    if scale is not None and scale.dtype != DType.FLOAT32:
        raise UnsupportedError("the scale is not float32")
    offset = constant(DType.INT32, 0) if zero is None else spread(b, x, zero, axis, block)
    factor = constant(DType.FLOAT32, 1) if scale is None else spread(b, x, scale, axis, block)
    return Quantized(x, cast(offset, DType.INT32), factor)


def rounded(x: Tensor, zero: Expr, dtype: DType) -> Tensor:
    """Scaled values as integers: ties go to even, and NaN to the lowest, as in ORT."""
    limits, offset = np.iinfo(dtype.numpy), cast(zero, DType.FLOAT32)
    low, high = compute("sub", limits.min, offset), compute("sub", limits.max, offset)
    above = compute("where", compute("less", low, x.expr), x.expr, low)
    within = compute("where", compute("less", above, high), above, high)
    return Tensor(x.shape, nearest_plus(within, zero, dtype))


def _in_steps(b: Builder, x: Tensor, step: Expr) -> Tensor:
    """``x / step``. As in ORT, the sums of an integer product take all their scales at once."""
    value, bias = x.expr, None
    if isinstance(value, Compute) and value.op == "add":
        value, bias = value.children
    match value:
        case Compute(op="mul", children=(Compute(op="cast", children=(sums,)) as real, scale)):
            parts = [part for part in (scale, bias) if part]
            is_product = any(load.dtype == DType.INT32 for load in loads(sums))
            is_by_column = len(step.axes.union(*(part.axes for part in parts))) <= 1
            if is_product and is_by_column and not Quantized.behind(Tensor(x.shape, value)):
                terms = [b.in_memory(x.part(compute("div", part, step))).expr for part in parts]
                return Tensor(x.shape, compute("fma" if bias else "mul", real, *terms))
    return x.map("div", step)


def quantize(b: Builder, x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """With one scale for all."""
    if scale.count != 1 or zero.dtype not in BYTES:
        raise UnsupportedError("the result has several scales, or is not of bytes")
    into = quantized(b, x, scale, zero, 0)
    return rounded(_in_steps(b, x, into.scale), into.zero, zero.dtype)


def _as_declared(b: Builder, op: Operation) -> Quantized:
    axis, block = op.attribute("axis", 1), op.attribute("block_size", 0)
    return quantized(b, op[0], op[1], op.optional(2), axis, block)


def _undoes(into: Quantized, whole: Quantized) -> bool:
    """Whether quantizing gives back the very integers, as in ORT's pairs around a view."""
    is_same = into.scale is whole.scale and into.zero is whole.zero
    return is_same and isinstance(into.scale, Const) and 1e-30 < abs(into.scale.value) < 1e30


@operator("QuantizeLinear")
def lower_quantize(b: Builder, op: Operation) -> Tensor:
    op.require_types(DType.FLOAT32)
    dtype = op[2].dtype if op.optional(2) else op.attribute("output_dtype") or DType.UINT8
    precision = op.attribute("precision", 0) or DType.FLOAT32
    if dtype not in _INTEGERS or precision not in (DType.FLOAT32, DType.FLOAT16):
        raise UnsupportedError("the result's type or the precision is not supported")
    into = _as_declared(b, op)
    if precision == DType.FLOAT16:
        steps = compute("div", *(cast(x, DType.FLOAT16) for x in (op[0].expr, into.scale)))
        return rounded(Tensor(op[0].shape, widened(steps)), into.zero, DType(dtype))
    if (whole := Quantized.behind(op[0])) and whole.values.dtype == dtype and _undoes(into, whole):
        return whole.values
    return rounded(_in_steps(b, op[0], into.scale), into.zero, DType(dtype))


def _as_weights(b: Builder, op: Operation, real: Tensor, zero: Tensor | None) -> Tensor:
    """A matrix in blocks, which a matmul along its blocked axis can then read narrow."""
    stored = op.packed.get(0)
    values, dtype = (stored.data, stored.dtype) if stored else (b.dense(op[0]), op[0].dtype)
    scale, real = op[1], b.dense(real)
    if zero is None and dtype in (DType.UINT4, DType.UINT8):
        zero = Tensor(scale.shape, constant(DType.UINT8, 0))
    zero = zero and Tensor(scale.shape, cast(zero.expr, DType.FLOAT32))
    order = [0, 1] if op.axis(2, 1) == 0 else [1, 0]
    first, second = (real.strides[axis] for axis in order)
    b.dequantized[real.permuted(order)] = Weights(
        values,
        dtype,
        before_widening(scale).permuted(order),
        zero and zero.permuted(order),
        op.attribute("block_size"),
        (first, second),
    )
    return real


@operator("DequantizeLinear", accepts=FOUR_BITS)
def lower_dequantize(b: Builder, op: Operation) -> Tensor:
    if op.attribute("output_dtype", 0) not in (0, DType.FLOAT32):
        raise UnsupportedError("the result is not float32")
    x, zero = integers_of(b, op, 0), integers_of(b, op, 2)
    unpacked = replace(op, inputs=(x, op[1], zero), packed={})
    unpacked.require_types(*_INTEGERS, DType.INT32)
    real = _as_declared(b, unpacked).real
    # Fusing it saves nothing: ORT never stores it either.
    b.gain -= storing_cost(real)
    is_narrow_matrix = real.rank == 2 and unpacked[0].dtype in BYTES and b.is_constant(real)
    if is_narrow_matrix and op.attribute("block_size", 0) in BLOCK_SIZES:
        return _as_weights(b, op, real, zero)
    return real


@operator("DynamicQuantizeLinear", reads=Reads.MEMORY)
def lower_dynamic_quantize(b: Builder, op: Operation) -> list[Tensor]:
    x = b.in_memory(op[0])
    b.expect_loss(x, TIE)
    rows = x.permuted([*x.memory_order(), None]) if x.rank else x.permuted([None, None])
    if rows.is_dense:
        # The last block reaches the end, and each overlaps the next by less than their number.
        blocks = sym.maximum(sym.minimum(sym.floordiv(rows.count, _BLOCK), _MOST_BLOCKS), 1)
        is_short = sym.less(rows.shape[-2], _SHORT_ROW)
        count = sym.select(is_short, blocks, sym.product(rows.shape[:-2]))
        apart = sym.select(is_short, sym.floordiv(rows.count, blocks), rows.shape[-2])
        length = sym.select(is_short, rows.count - (blocks - 1) * apart, apart)
        rows = rows.restrided((count, length, 1), lambda _: (apart, 1, 0))
    # One loop finds both ends of a row while it is in the cache: the highest, and minus the lowest.
    # As in ORT, a NaN has no say in the range, which the whole batch shares.
    highest, lowest = (
        b.reduce(end, rows, [rows.rank - 2]).expr for end in ("max_number", "min_number")
    )
    pairs = (*rows.shape[:-2], 1, 2)
    is_first = compute("equal", position(pairs, len(pairs) - 1).expr, 0)
    ends = b.dense(Tensor(pairs, compute("where", is_first, highest, compute("neg", lowest))))
    ends = b.dense(b.reshape(b.reduce("max", ends, range(ends.rank - 1)), (2,)).map("max", 0))
    above, below = (ends.sliced(0, i, 1).permuted([]) for i in range(2))

    span = above.map("add", below.expr)
    step = compute("where", compute("equal", span.expr, 0), 1, compute("div", span.expr, 255))
    scale = b.dense(Tensor((), step))
    zero = b.dense(rounded(below.map("div", scale.expr), constant(DType.INT32, 0), DType.UINT8))
    return [quantize(b, x, scale, zero), scale, zero]


def require_bytes(op: Operation, *positions: int) -> None:
    for at in positions:
        op.require_types(*BYTES, position=at)


@operator("MatMulInteger", reads=Reads.MEMORY)
def lower_matmul_integer(b: Builder, op: Operation) -> Tensor:
    require_bytes(op, 0, 1)

    def multiply(x: Tensor, w: Tensor) -> Tensor:
        left = quantized(b, x, None, op.optional(2), -2)
        right = quantized(b, w, None, op.optional(3), -1)
        if w.rank > 2:
            return matmul(b, left.centred, right.centred)
        b.require_equal(x.shape[-1], w.shape[0], "the inner sizes")
        return integer_matmul(b, left, right)

    return with_vectors_as_matrices(multiply, op[0], op[1])


@operator("QLinearMatMul", reads=Reads.MEMORY)
def lower_qlinear_matmul(b: Builder, op: Operation) -> Tensor:
    require_bytes(op, 0, 3)

    def multiply(x: Tensor, w: Tensor) -> Tensor:
        left, right = quantized(b, x, op[1], op[2], -2), quantized(b, w, op[4], op[5], -1)
        return matmul(b, left.real, right.real)

    return quantize(b, with_vectors_as_matrices(multiply, op[0], op[3]), op[6], op[7])
