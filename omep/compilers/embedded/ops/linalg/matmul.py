"""Matrix products."""

from __future__ import annotations

import functools
from collections.abc import Callable

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import constant
from omep.compilers.embedded.ir.calls import FEW_COLUMNS
from omep.compilers.embedded.ir.expr import Compute, Const, loads
from omep.compilers.embedded.ir.steps import MatMul
from omep.compilers.embedded.ir.tensor import Shape, Tensor, empty
from omep.compilers.embedded.ops.quantization.narrow import (
    Quantised,
    bf16_product,
    quantised_product,
)
from omep.compilers.embedded.ops.registry import Operation, Reads, operator
from omep.graph import symbolic as sym
from omep.graph.model import DType

#: Microseconds for a multiply-add: what the tuned kernel saves, and what a plain loop loses.
_KERNEL_GAIN, _LOOP_LOSS = 1e-6, 3e-4
#: A product with less depth and fewer columns than this is over before a kernel has begun.
_TINY = 8


def _without_factor(x: Tensor) -> tuple[Tensor, float]:
    """A scaled view can be multiplied where it lies, and the result scaled instead."""
    if isinstance(x.expr, Compute) and x.expr.op == "mul":
        rest, factor = Tensor(x.shape, x.expr.children[0]), x.expr.children[1]
        if rest.is_view and isinstance(factor, Const) and 1e-3 < abs(factor.value) < 1e3:
            return rest, factor.value
    return x, 1.0


def matmul(b: Builder, left: Tensor, right: Tensor) -> Tensor:
    """Of two stacks of matrices, whose batch axes broadcast."""
    depth = b.require_equal(left.shape[-1], right.shape[-2], "the inner sizes")
    batch = b.broadcast_shape(left.shape[:-2], right.shape[:-2])
    shape = (*batch, left.shape[-2], right.shape[-1])
    if right.rank == 2 and (narrow := _narrow_product(b, left, right)):
        return narrow
    work = sym.hint(sym.product(shape) * depth)
    if left.dtype != DType.FLOAT32:
        b.gain -= work * _LOOP_LOSS
        return _matmul_as_loop(b, left, right, shape)
    b.gain += work * (_KERNEL_GAIN if _beats_ort(b, shape, right) else -_KERNEL_GAIN)
    if isinstance(depth, int) and 0 < depth <= _TINY and sym.highest(shape[-1]) < _TINY:
        return _matmul_unrolled(b, left, right, shape, depth)

    (left, left_factor), (right, right_factor) = _without_factor(left), _without_factor(right)
    right = b.in_memory(right)
    if not right.has_unit_stride(-2):
        right = b.contiguous_along(right, -1)
    left = b.contiguous_along(left, -1)
    if left.rank > 2 and right.rank == 2:
        # One matrix for all: the batch is just more rows.
        rows = b.reshape(left, (sym.product(left.shape[:-1]), left.shape[-1]))
        flat = matmul_of_views(b, b.contiguous_along(rows, -1), right)
        result = b.reshape(flat, shape)
    else:
        left = left.broadcast_to((*batch, *left.shape[-2:]))
        result = matmul_of_views(b, left, right.broadcast_to((*batch, *right.shape[-2:])))
    return result.map("mul", left_factor * right_factor)


def _beats_ort(b: Builder, shape: Shape, right: Tensor) -> bool:
    """Not if the tiles stay half empty, or if one row only waits for a matrix of the run."""
    is_narrow = FEW_COLUMNS < sym.highest(shape[-1]) < 2 * b.target.panel
    return not is_narrow and (sym.product(shape[:-1]) != 1 or b.is_constant(right))


def _narrow_product(b: Builder, left: Tensor, right: Tensor) -> Tensor | None:
    """With a matrix of weights, in fewer bits than float32 where the model or the user asks."""
    if left.dtype != DType.FLOAT32 or any(x.buffer.weight is None for x in loads(right.expr)):
        return None
    inputs, weights = Quantised.behind(left), Quantised.behind(right)
    if inputs and weights and inputs.is_uniform_along(-1) and weights.is_uniform_along(0):
        return quantised_product(b, inputs, weights)
    if b.target.multiplies_in_bf16:
        b.gain += sym.hint(left.count * right.shape[1]) * _KERNEL_GAIN
        return bf16_product(b, left, right)
    return None


def matmul_of_views(b: Builder, left: Tensor, right: Tensor) -> Tensor:
    result = empty(left.dtype, (*left.shape[:-1], right.shape[-1]))
    b.emit(MatMul(result, left, right))
    return result


def _matmul_unrolled(b: Builder, left: Tensor, right: Tensor, shape: Shape, depth: int) -> Tensor:
    left, right = b.in_memory(left), b.in_memory(right)
    total = Tensor(shape, constant(left.dtype, 0))
    for k in range(depth):
        column, row = left.sliced(-1, k, 1), right.sliced(-2, k, 1)
        total = column.broadcast_to(shape).map("fma", row.broadcast_to(shape).expr, total.expr)
    return b.dense(total)


def _matmul_as_loop(b: Builder, left: Tensor, right: Tensor, shape: Shape) -> Tensor:
    space = (*shape[:-1], left.shape[-1], shape[-1])
    columns = b.in_memory(left).arranged([*range(left.rank), None]).broadcast_to(space)
    rows = b.in_memory(right).arranged(
        [*range(right.rank - 2), None, right.rank - 2, right.rank - 1]
    )
    rows = rows.broadcast_to((*space[:-2], *right.shape[-2:]))
    total = b.reduce("add", columns.map("mul", rows.expr), [len(space) - 2])
    return b.in_memory(total.arranged([*range(len(space) - 2), len(space) - 1]))


def with_vectors_as_matrices(
    multiply: Callable[[Tensor, Tensor], Tensor], left: Tensor, right: Tensor
) -> Tensor:
    if left.rank == 0 or right.rank == 0:
        raise UnsupportedError("an operand is a scalar")
    result = multiply(
        left.arranged([None, 0]) if left.rank == 1 else left,
        right.arranged([0, None]) if right.rank == 1 else right,
    )
    dropped = [result.rank - 2] * (left.rank == 1) + [result.rank - 1] * (right.rank == 1)
    return result.arranged([axis for axis in range(result.rank) if axis not in dropped])


@operator("MatMul", reads=Reads.MEMORY)
def lower_matmul(b: Builder, op: Operation) -> Tensor:
    return with_vectors_as_matrices(functools.partial(matmul, b), op[0], op[1])


@operator("Gemm", reads=Reads.MEMORY)
def lower_gemm(b: Builder, op: Operation) -> Tensor:
    op.require_types(DType.FLOAT32, DType.FLOAT64)
    if op[0].rank != 2 or op[1].rank != 2:
        raise UnsupportedError("an operand is no matrix")
    left = op[0].swapped(0, 1) if op.attribute("transA", 0) else op[0]
    right = op[1].swapped(0, 1) if op.attribute("transB", 0) else op[1]
    b.require_equal(left.shape[1], right.shape[0], "the inner sizes", argument=True)
    result = matmul(b, left, right).map("mul", op.attribute("alpha", 1.0))
    bias, beta = op.optional(2), op.attribute("beta", 1.0)
    if bias is None or beta == 0:
        return result
    return result.map("add", b.broadcast_one_way(bias.map("mul", beta), result.shape).expr)
