"""Multiplies by one matrix of weights, in whatever format."""

from __future__ import annotations

from omep.compilers.embedded.builder import Builder
from omep.compilers.embedded.ir.expr import Compute
from omep.compilers.embedded.ir.steps import MatMul, Weights
from omep.compilers.embedded.ir.tensor import Tensor, empty, view
from omep.compilers.embedded.selection.matmul_loops import UNROLLED, unrolled
from omep.compilers.embedded.selection.table import emit_for_kernel, select
from omep.graph import symbolic as sym
from omep.graph.model import HALVES, DType
from omep.graph.symbolic import Size


def before_widening(x: Tensor) -> Tensor:
    """A matrix of half floats can be read as it is stored, which is half the traffic."""
    match x.expr:
        case Compute(op="cast", dtype=DType.FLOAT32, children=(stored,)):
            if x.rank == 2 and stored.dtype in HALVES:
                return Tensor(x.shape, stored)
    return x


def matmul_with_matrix(
    b: Builder,
    a: Tensor,
    weights: Weights,
    columns: Size,
    a_zero: Tensor | None = None,
    may_quantize: bool = False,
) -> Tensor:
    """The batch is just more rows. The caller has checked the inner sizes."""
    dtype = DType.INT32 if a.dtype.bits == 8 else a.dtype
    result = empty(dtype, (*a.shape[:-1], columns))
    matrix = view(result.buffer, (sym.product(a.shape[:-1]), columns))
    step = MatMul(matrix, a, weights, a_zero, may_quantize)
    if select(b, step) is UNROLLED:
        # As an expression it joins the loop of what follows.
        b.gain += UNROLLED.gain(b, step)
        return unrolled(b, MatMul(result, a, weights))
    emit_for_kernel(b, step)
    return result
