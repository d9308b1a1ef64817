"""Products of 8-bit and 16-bit elements.

Neighbours along the depth share a 32-bit word. The GEMM kernel moves such words exactly as it
moves floats, and only its innermost instruction differs.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import bitcast, cast, compute, constant
from omep.compilers.embedded.ir.calls import pack, packed_product
from omep.compilers.embedded.ir.expr import Compute, Expr
from omep.compilers.embedded.ir.steps import Call, Out
from omep.compilers.embedded.ir.tensor import Tensor, empty, view
from omep.compilers.embedded.ops.conv import sliding
from omep.compilers.embedded.target import Target
from omep.graph import symbolic as sym
from omep.graph.model import DType
from omep.graph.symbolic import Size

BYTES = (DType.UINT8, DType.INT8)

#: Microseconds for a multiply-add: saved where there is an instruction for it, else lost.
_GAIN, _LOSS = 3e-7, 3e-5
#: As in ``kernels/gemm/bounded_gemm.h``: words of a group and a segment, and its lengths.
_GROUP, _SEGMENT, _LENGTHS = 8, 32, 16
#: A smaller matrix does not repay the measuring of each row.
_LEAST_BOUNDED_SIDE = 128


@dataclass(frozen=True)
class Quantised:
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
    def behind(cls, x: Tensor) -> Quantised | None:
        """The bytes that a tensor was dequantised from, if it was."""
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

    def is_uniform_along(self, *axes: int) -> bool:
        return (self.zero.axes | self.scale.axes).isdisjoint(a % self.values.rank for a in axes)

    def moved(self, values: Tensor, axes: Sequence[int | None]) -> Quantised:
        """For rearranged values, given where the axes of the zero and the scale went."""
        zero, scale = (Tensor(self.values.shape, x).arranged(axes) for x in (self.zero, self.scale))
        return Quantised(values, zero.expr, scale.expr)

    def beside_product(self, part: Expr, rank: int) -> Expr:
        """The zero or the scale of a right-hand matrix, over a product of this rank."""
        return Tensor(self.values.shape, part).arranged([*[None] * (rank - 1), 1]).expr


@dataclass(frozen=True)
class _Words:
    """Both sides of a product, laid out for a kernel."""

    left: Tensor
    packed: Tensor
    columns: Size

    @classmethod
    def of(cls, b: Builder, left: Tensor, right: Tensor) -> _Words:
        """The left has any rank and a narrow type. The right is a matrix of int32 that fit it."""
        depth, columns = right.shape
        bits = 8 * left.dtype.numpy.itemsize
        group = 32 // bits
        words = sym.ceildiv(depth, group)
        if (spare := words * group - depth) != 0:
            left = sliding.padded(b, left, [*[(0, 0)] * (left.rank - 1), (0, spare)])
            right = sliding.padded(b, right, [(0, spare), (0, 0)])
        parts = (
            right.sliced(0, i, words, group).map("and", 2**bits - 1).map("shift_left", i * bits)
            for i in range(group)
        )
        joined = functools.reduce(functools.partial(compute, "or"), (part.expr for part in parts))
        packed, packing = pack(b.dense(Tensor((words, columns), joined)), b.target.panel)
        b.emit(packing)
        return cls(b.dense(left), packed, columns)

    @property
    def rows(self) -> Size:
        return sym.product(self.left.shape[:-1])

    def result(self, dtype: DType) -> tuple[Tensor, dict[str, Any]]:
        """A place for the product, and the ``omep_gemm_args`` that fill it."""
        product = empty(dtype, (*self.left.shape[:-1], self.columns))
        matrix = view(product.buffer, (self.rows, self.columns))
        return product, packed_product(self.left, self.packed.shape[1], self.packed, matrix)

    def product(self, b: Builder, kernel: str, dtype: DType) -> Tensor:
        product, fields = self.result(dtype)
        b.emit(Call(kernel, fields, self.columns, hands_over=True))
        return product

    def bounded_product(self, b: Builder, zero: Tensor, sums: Tensor) -> Tensor:
        """By ``kernels/gemm/bounded_gemm.h``, with the left's zero point taken off."""
        panels, depth, panel = self.packed.shape
        segments = sym.ceildiv(depth, _SEGMENT)
        limits = empty(DType.UINT16, (panels, segments, _LENGTHS))
        totals = empty(DType.INT32, (panels, sym.ceildiv(depth, _GROUP) + 1, panel))
        measuring = {"b": self.packed, "panels": panels, "depth": depth}
        measuring["zero_is_0"] = zero.expr is constant(DType.INT32, 0)
        zero = b.in_memory(zero)
        b.emit(Call("column_limits", measuring | {"limits": Out(limits), "totals": Out(totals)}))
        if (self.left, zero) not in b.row_lengths:
            lengths = empty(DType.UINT16, (self.rows, segments, _LENGTHS))
            measuring = {"a": self.left, "rows": self.rows, "depth": depth, "zero": zero}
            b.emit(Call("row_lengths", measuring | {"lengths": Out(lengths)}))
            b.row_lengths[self.left, zero] = lengths
        product, fields = self.result(DType.INT32)
        bounds = {"zero": zero, "sums": sums, "limits": limits, "totals": totals}
        bounds["lengths"] = b.row_lengths[self.left, zero]
        b.emit(Call("bounded_gemm", {"product": fields, **bounds}, self.columns, hands_over=True))
        return product


def _retyped(x: Quantised, dtype: DType) -> Quantised:
    """The same numbers, in the other type of byte."""
    if x.values.dtype == dtype:
        return x
    values = Tensor(x.values.shape, cast(x.values.expr, dtype)).map("xor", 128)
    return Quantised(values, compute("add", x.zero, 128 if dtype == DType.UINT8 else -128), x.scale)


def _is_worth_bounding(left: Quantised, right: Quantised, target: Target) -> bool:
    depth, columns = right.values.shape
    return (
        not target.has_byte_dots
        and not left.zero.axes
        and sym.lowest(depth) >= _LEAST_BOUNDED_SIDE
        and sym.hint(columns) >= _LEAST_BOUNDED_SIDE
    )


def _once_for_columns(b: Builder, product: Tensor, term: Expr) -> Expr:
    """A term that all rows share is stored, so that the epilogue has one load for it."""
    is_shared = term.axes == {product.rank - 1}
    return b.in_memory(product.part(term)).expr if is_shared else term


def integer_product(b: Builder, left: Quantised, right: Quantised) -> Tensor:
    """The int32 product with a matrix, zero points taken off. The depths have been checked."""
    if not (left.is_uniform_along(-1) and right.is_uniform_along(0)):
        raise UnsupportedError("a zero point changes along the depth")
    target, rank = b.target, left.values.rank
    work = sym.hint(left.values.count * right.values.shape[1])
    is_x86 = target.is_native and "avx2" in target.cpu.features
    b.gain += work * (_GAIN if is_x86 else -_LOSS)
    # Without VNNI the byte instructions saturate. ORT uses them for these two types alone.
    is_as_in_ort = is_x86 and (left.values.dtype, right.values.dtype) == BYTES
    if not (target.has_byte_dots or is_as_in_ort):
        shorts = Tensor(left.values.shape, cast(left.centred.expr, DType.INT16))
        return _Words.of(b, shorts, right.centred).product(b, "short_gemm", DType.INT32)

    left, right = _retyped(left, DType.UINT8), _retyped(right, DType.INT8)
    left = Quantised(b.dense(left.values), left.zero, left.scale)
    weights = Tensor(right.values.shape, cast(right.values.expr, DType.INT32))
    nothing = constant(DType.INT32, 0)
    sums = b.reduce("add", weights, [0])
    if _is_worth_bounding(left, right, target):
        zero = Tensor(left.values.shape, left.zero).arranged([])
        product = _Words.of(b, left.values, weights).bounded_product(b, zero, b.dense(sums))
    else:
        product = _Words.of(b, left.values, weights).product(b, "byte_gemm", DType.INT32)
        if left.zero is not nothing:
            offset = compute("mul", left.zero, right.beside_product(b.in_memory(sums).expr, rank))
            product = product.map("sub", _once_for_columns(b, product, offset))
    if right.zero is not nothing:
        of_rows = b.in_memory(b.reduce("add", left.centred, [rank - 1])).expr
        product = product.map(
            "sub", compute("mul", of_rows, right.beside_product(right.zero, rank))
        )
    return product


def quantised_product(b: Builder, left: Quantised, right: Quantised) -> Tensor:
    """The float32 product with a matrix."""
    product = integer_product(b, left, right)
    scale = compute("mul", left.scale, right.beside_product(right.scale, product.rank))
    return Tensor(product.shape, cast(product.expr, DType.FLOAT32)).map("mul", scale)


def _bf16_bits(x: Tensor) -> Tensor:
    """Rounded to the nearest, ties to even."""
    bits = bitcast(x.expr, DType.INT32)
    is_odd = compute("and", compute("shift_right", bits, 16), 1)
    rounded = compute("shift_right", compute("add", compute("add", bits, 0x7FFF), is_odd), 16)
    return Tensor(x.shape, compute("where", compute("equal", x.expr, x.expr), rounded, 0x7FC0))


def bf16_product(b: Builder, left: Tensor, right: Tensor) -> Tensor:
    halves = Tensor(left.shape, cast(_bf16_bits(left).expr, DType.INT16))
    return _Words.of(b, halves, _bf16_bits(right)).product(b, "bf16_gemm", DType.FLOAT32)
