"""Tensors of bytes with a zero point and a scale, and their matmuls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import cast, compute, constant
from omep.compilers.embedded.ir.expr import Compute, Expr
from omep.compilers.embedded.ir.steps import Weights
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.ops.linalg.weights import matmul_with_matrix
from omep.compilers.embedded.selection.integer_gemm import retyped
from omep.graph.model import DType

BYTES = (DType.UINT8, DType.INT8)


@dataclass(frozen=True)
class Quantized:
    """``(values - zero) * scale``. The int32 zero and the scale range over the values' space."""

    values: Tensor
    zero: Expr
    scale: Expr

    @property
    def centred(self) -> Tensor:
        return Tensor(self.values.shape, cast(self.values.expr, DType.INT32)).map("sub", self.zero)

    @property
    def real(self) -> Tensor:
        return Tensor(self.values.shape, cast(self.centred.expr, DType.FLOAT32)).map(
            "mul", self.scale
        )

    @classmethod
    def behind(cls, x: Tensor) -> Quantized | None:
        """The bytes that a tensor was dequantized from, if it was."""
        match x.expr:
            case Compute(op="mul", children=(Compute(op="cast", children=(centred,)), scale)):
                zero: Expr = constant(DType.INT32, 0)
                if isinstance(centred, Compute) and centred.op == "sub":
                    centred, zero = centred.children
                if isinstance(centred, Compute) and centred.op == "cast":
                    (values,) = centred.children
                    if values.dtype in BYTES and centred.dtype == DType.INT32:
                        return cls(Tensor(x.shape, values), zero, scale)
        return None

    def retyped(self, dtype: DType) -> Quantized:
        """The same numbers, from this type of byte."""
        return Quantized(*retyped(self.values, self.zero, dtype), self.scale)

    def is_uniform_along(self, *axes: int) -> bool:
        return (self.zero.axes | self.scale.axes).isdisjoint(a % self.values.rank for a in axes)

    def moved(self, values: Tensor, axes: Sequence[int | None]) -> Quantized:
        """For rearranged values, given where the axes of the zero and the scale went."""
        zero, scale = (Tensor(self.values.shape, x).permuted(axes) for x in (self.zero, self.scale))
        return Quantized(values, zero.expr, scale.expr)


def integer_matmul(b: Builder, left: Quantized, right: Quantized) -> Tensor:
    """The int32 product with a matrix, zero points taken off. The inner sizes have been checked."""
    if not (left.is_uniform_along(-1) and right.is_uniform_along(0)):
        raise UnsupportedError("a zero point changes along the inner axis")
    weights = Weights(right.values, right.values.dtype, zero=right.values.part(right.zero))
    a_zero = left.values.part(left.zero)
    return matmul_with_matrix(b, left.values, weights, right.values.shape[1], a_zero)


def quantized_matmul(b: Builder, left: Quantized, right: Quantized) -> Tensor:
    """The float32 product with a matrix."""
    sums = integer_matmul(b, left, right)
    by_column = Tensor(right.values.shape, right.scale).permuted([*[None] * (sums.rank - 1), 1])
    scale = compute("mul", left.scale, by_column.expr)
    return Tensor(sums.shape, cast(sums.expr, DType.FLOAT32)).map("mul", scale)
