"""The convolutions that take integers."""

from __future__ import annotations

from dataclasses import replace

from omep.compilers.embedded.builder import Builder, UnsupportedError, storing_cost
from omep.compilers.embedded.ir.arithmetic import compute
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.ops.conv.convolution import has_integer_sums, integer_conv, lower_conv
from omep.compilers.embedded.ops.quantization.linear import quantize, quantized, require_bytes
from omep.compilers.embedded.ops.registry import Operation, Reads, operator
from omep.graph.model import DType


@operator("ConvInteger", reads=Reads.MEMORY)
def lower_conv_integer(b: Builder, op: Operation) -> Tensor:
    require_bytes(op, 0, 1)
    x = quantized(b, op[0], None, op.optional(2), 1)
    weights = quantized(b, op[1], None, op.optional(3), 0)
    if not has_integer_sums(x, weights):
        raise UnsupportedError("the input has several zero points")
    if b.target.may_saturate:
        # ORT's kernel for this operator is exact, and so is omep's for signed inputs.
        x = x.retyped(DType.INT8)
    return integer_conv(b, replace(op, inputs=(x.real, weights.real)), x, weights)


@operator("QLinearConv", reads=Reads.MEMORY)
def lower_qlinear_conv(b: Builder, op: Operation) -> Tensor:
    require_bytes(op, 0, 3)
    if op[1].count != 1:
        raise UnsupportedError("the input has several scales")
    x, weights = quantized(b, op[0], op[1], op[2], 1), quantized(b, op[3], op[4], op[5], 0)
    bias = op.optional(8)
    if bias is not None:
        scale = b.elementwise(lambda a, c: compute("mul", a, c), b.reshape(op[1], ()), op[4])
        bias = quantized(b, bias, scale, None, 0).real
    real = lower_conv(b, replace(op, inputs=(x.real, weights.real, bias)))
    b.gain += storing_cost(real)
    return quantize(b, real, op[6], op[7])
