"""Matrix multiplication."""

from __future__ import annotations

import functools
from collections.abc import Callable

from omep.compilers.embedded.builder import Builder, UnsupportedError, storing_cost
from omep.compilers.embedded.ir.expr import Compute, Const, loads
from omep.compilers.embedded.ir.steps import Loop, MatMul, Softmax, Step, Weights
from omep.compilers.embedded.ir.tensor import Tensor, empty
from omep.compilers.embedded.ops.linalg.quantized import Quantized, quantized_matmul
from omep.compilers.embedded.ops.linalg.weights import before_widening, matmul_with_matrix
from omep.compilers.embedded.ops.registry import Operation, Reads, operator
from omep.compilers.embedded.selection.packing import with_unit_stride
from omep.compilers.embedded.selection.table import emit_for_kernel
from omep.graph import symbolic as sym
from omep.graph.model import DType

#: Microseconds for a multiply-add: what the two matmuls of attention were charged, and more.
_ATTENTION_GAIN = 4e-6


def _without_factor(x: Tensor) -> tuple[Tensor, float]:
    """A scaled view can be multiplied where it lies, and the result scaled instead."""
    if isinstance(x.expr, Compute) and x.expr.op == "mul" and x.dtype == DType.FLOAT32:
        rest, factor = Tensor(x.shape, x.expr.children[0]), x.expr.children[1]
        if rest.is_view and isinstance(factor, Const) and 1e-3 < abs(factor.value) < 1e3:
            return rest, factor.value
    return x, 1.0


def _may_join_rows(b: Builder, left: Tensor, right: Tensor) -> bool:
    """Whether tiny matrices may share one right side. If they are dense, they run as one GEMM."""
    if min(left.rank, right.rank) < 3 or sym.highest(left.shape[-2]) >= b.target.tile_rows:
        return False
    return left.shape[-3] != right.shape[-3] and sym.lowest(right.shape[-3]) <= 1


def _scores_behind(b: Builder, weights: Tensor) -> MatMul | None:
    """The matmul of whose result the tensor is the softmax, with or without a loop after it."""

    def producers(x: Tensor) -> list[Step]:
        return [b.writers[load.buffer] for load in loads(x.expr) if load.buffer in b.writers]

    steps = producers(weights)
    steps += [s for step in steps if isinstance(step, Loop) for s in producers(step.value)]
    before = (s for step in steps if isinstance(step, Softmax) for s in producers(step.value))
    return next((step for step in before if isinstance(step, MatMul)), None)


def matmul(b: Builder, left: Tensor, right: Tensor) -> Tensor:
    """Of two stacks of matrices, whose batch axes broadcast."""
    b.require_equal(left.shape[-1], right.shape[-2], "the inner sizes")
    batch = b.broadcast_shape(left.shape[:-2], right.shape[:-2])
    if set(right.shape[:-2]) == {1} and b.is_constant(right):
        # With one matrix of weights, the batch is just more rows.
        left = left.broadcast_to((*batch, *left.shape[-2:]))
        right = right.permuted([right.rank - 2, right.rank - 1])
    if (blocks := b.dequantized.get(right)) and 0 not in right.shape:
        left = left.restrided((*left.shape[:-1], right.shape[0]), lambda strides: strides)
        return matmul_with_matrix(b, left, blocks, right.shape[1])
    is_weights = right.rank == 2 and all(x.buffer.weight is not None for x in loads(right.expr))
    if is_weights and (inputs := Quantized.behind(left)):
        weights = Quantized.behind(right)
        if weights and inputs.is_uniform_along(-1) and weights.is_uniform_along(0):
            return quantized_matmul(b, inputs, weights)

    (left, left_factor), (right, right_factor) = _without_factor(left), _without_factor(right)
    right = with_unit_stride(b, before_widening(right))
    if not is_weights:
        # Attention is recognised by its views. With weights, the kernel picks the form of A.
        if left.is_view and not left.has_unit_stride(-1):
            # ORT reads a transposed A where it lies.
            b.gain -= storing_cost(left)
        left = b.dense(left) if _may_join_rows(b, left, right) else b.contiguous_along(left, -1)
    if not is_weights and (first := _scores_behind(b, left)):
        # The two will most likely run as one attention kernel, and not each at ORT's speed.
        b.gain += _ATTENTION_GAIN * sym.hint(first.multiplications + left.count * right.shape[-1])
        b.gain += storing_cost(left)
    if right.rank == 2:
        result = matmul_with_matrix(b, left, Weights.plain(right), right.shape[1])
    else:
        left, right = (x.broadcast_to((*batch, *x.shape[-2:])) for x in (left, right))
        result = empty(left.dtype, (*left.shape[:-1], right.shape[-1]))
        emit_for_kernel(b, MatMul(result, left, Weights.plain(right)))
    return result.map("mul", left_factor * right_factor)


def with_vectors_as_matrices(
    multiply: Callable[[Tensor, Tensor], Tensor], left: Tensor, right: Tensor
) -> Tensor:
    if left.rank == 0 or right.rank == 0:
        raise UnsupportedError("an operand is a scalar")
    result = multiply(
        left.permuted([None, 0]) if left.rank == 1 else left,
        right.permuted([0, None]) if right.rank == 1 else right,
    )
    dropped = [result.rank - 2] * (left.rank == 1) + [result.rank - 1] * (right.rank == 1)
    return result.permuted([axis for axis in range(result.rank) if axis not in dropped])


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
