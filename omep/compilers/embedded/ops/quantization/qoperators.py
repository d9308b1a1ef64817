"""ORT's own operators from bytes to bytes, as its quantizer writes them in the QOperator format."""

from __future__ import annotations

import functools

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import compute, constant, sigmoid
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.ops.linalg.matmul import matmul
from omep.compilers.embedded.ops.math.activations import leaky_relu
from omep.compilers.embedded.ops.nn.pooling import global_pool
from omep.compilers.embedded.ops.quantization.linear import quantize, quantized, require_bytes
from omep.compilers.embedded.ops.registry import MICROSOFT, Operation, Reads, operator
from omep.compilers.embedded.ops.tensor.slicing import concatenate


def _real(b: Builder, op: Operation, at: int) -> Tensor:
    """Of the bytes at this position, which their scale and their zero point follow."""
    require_bytes(op, at)
    if op[at + 1].count != 1:
        raise UnsupportedError("an input has several scales")
    return quantized(b, op[at], op[at + 1], op.optional(at + 2), 0).real


def _bytes(b: Builder, op: Operation, x: Tensor, at: int, like: Tensor) -> Tensor:
    """With the scale at this position, and the zero point after it."""
    return quantize(b, x, op[at], op.optional(at + 1) or Tensor((), constant(like.dtype, 0)))


@operator("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def lower_qlinear_arithmetic(b: Builder, op: Operation) -> Tensor:
    combine = functools.partial(compute, "add" if op.type == "QLinearAdd" else "mul")
    return _bytes(b, op, b.elementwise(combine, _real(b, op, 0), _real(b, op, 3)), 6, op[0])


@operator("QLinearSigmoid", "QLinearLeakyRelu", domain=MICROSOFT)
def lower_qlinear_activation(b: Builder, op: Operation) -> Tensor:
    x = _real(b, op, 0)
    if op.type == "QLinearSigmoid":
        return _bytes(b, op, Tensor(x.shape, sigmoid(x.expr)), 3, op[0])
    return _bytes(b, op, Tensor(x.shape, leaky_relu(x.expr, op.attribute("alpha", 0.01))), 3, op[0])


@operator("QLinearGlobalAveragePool", reads=Reads.MEMORY, domain=MICROSOFT)
def lower_qlinear_global_pool(b: Builder, op: Operation) -> Tensor:
    x = _real(b, op, 0)
    if op.attribute("channels_last", 0):
        raise UnsupportedError("channels_last is not supported")
    return _bytes(b, op, global_pool(b, x, averages=True), 3, op[0])


@operator("QLinearConcat", reads=Reads.MEMORY, domain=MICROSOFT)
def lower_qlinear_concat(b: Builder, op: Operation) -> Tensor:
    parts = [_bytes(b, op, _real(b, op, at), 0, op[1]) for at in range(2, len(op.inputs), 3)]
    return concatenate(b, parts, op.attribute("axis", 0))


@operator("QGemm", reads=Reads.MEMORY, domain=MICROSOFT)
def lower_qgemm(b: Builder, op: Operation) -> Tensor:
    require_bytes(op, 3)
    left, weights = _real(b, op, 0), op[3]
    if left.rank != 2 or weights.rank != 2:
        raise UnsupportedError("an operand is no matrix")
    left = left.swapped(0, 1) if op.attribute("transA", 0) else left
    weights = weights.swapped(0, 1) if op.attribute("transB", 0) else weights
    result = matmul(b, left, quantized(b, weights, op[4], op.optional(5), 1).real)
    if (bias := op.optional(6)) is not None:
        scale = b.elementwise(functools.partial(compute, "mul"), b.reshape(op[1], ()), op[4])
        bias = b.broadcast_one_way(bias, result.shape)
        result = result.map("add", quantized(b, bias, scale, None, 1).real.expr)
    result = result.map("mul", op.attribute("alpha", 1.0))
    return result if op.optional(7) is None else _bytes(b, op, result, 7, op[0])
