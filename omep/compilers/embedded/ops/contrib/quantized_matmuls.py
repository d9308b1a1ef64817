"""Matmuls of bytes that ORT has fused with the scaling after them, or the quantizing before."""

from __future__ import annotations

import functools
from dataclasses import replace

from omep.compilers.embedded.builder import Builder
from omep.compilers.embedded.ir.arithmetic import cast, compute
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.ops.contrib.fused import with_bias
from omep.compilers.embedded.ops.quantization.linear import (
    lower_dynamic_quantize,
    lower_matmul_integer,
)
from omep.compilers.embedded.ops.registry import MICROSOFT, Operation, Reads, operator
from omep.graph.model import DType


@operator("MatMulIntegerToFloat", reads=Reads.MEMORY, domain=MICROSOFT)
def lower_matmul_integer_to_float(b: Builder, op: Operation) -> Tensor:
    op.require_types(DType.FLOAT32, position=2)
    operands = op[0], op[1], op.optional(4), op.optional(5)
    sums = lower_matmul_integer(b, replace(op, inputs=operands))
    scales = (x.permuted([]) if x.count == 1 else x for x in (op[2], op[3]))
    scale = b.in_memory(b.elementwise(functools.partial(compute, "mul"), *scales))
    real = Tensor(sums.shape, cast(sums.expr, DType.FLOAT32))
    return with_bias(
        b, real.map("mul", b.broadcast_one_way(scale, real.shape).expr), op.optional(6)
    )


@operator("DynamicQuantizeMatMul", reads=Reads.MEMORY, domain=MICROSOFT)
def lower_dynamic_quantize_matmul(b: Builder, op: Operation) -> Tensor:
    op.require_types(DType.FLOAT32)
    a, scale, zero = lower_dynamic_quantize(b, op)
    operands = a, op[1], scale, op[2], zero, op.optional(3), op.optional(4)
    return lower_matmul_integer_to_float(b, replace(op, inputs=operands))
