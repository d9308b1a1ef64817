"""Spreads integers that share bytes out to a byte each."""

from __future__ import annotations

import math

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import cast
from omep.compilers.embedded.ir.tensor import Tensor, empty
from omep.compilers.embedded.ops.registry import Operation
from omep.graph.model import DType
from omep.graph.symbolic import Size

FOUR_BITS = (DType.INT4, DType.UINT4)


def unpacked(
    b: Builder, data: Tensor, bits: int, count: Size | None = None, *, is_signed: bool = False
) -> Tensor:
    """The values along the last axis of uint8, lowest bits first; only ``count``, if given."""
    if bits == 8:
        return data
    share, (*outer, length) = 8 // bits, data.shape
    values = empty(DType.INT8 if is_signed else DType.UINT8, (*outer, length * share))
    for place in range(share):
        part = data.map("shift_right", place * bits).map("and", 2**bits - 1)
        if is_signed:
            sign = 2 ** (bits - 1)
            part = Tensor(part.shape, cast(part.expr, DType.INT8)).map("xor", sign).map("sub", sign)
        b.store(values.sliced(-1, place, length, share), part)
    if count is None:
        return values
    if not (isinstance(count, int) and isinstance(length, int) and count <= length * share):
        raise UnsupportedError("too few packed values are given, or their count is not static")
    return values.sliced(-1, 0, count)


def integers_of(b: Builder, op: Operation, position: int) -> Tensor | None:
    """An optional input, with a byte for each value if it is a 4-bit constant."""
    if position not in op.packed:
        return op.optional(position)
    stored = op.packed[position]
    is_signed = stored.dtype == DType.INT4
    flat = unpacked(b, stored.data, 4, math.prod(stored.shape), is_signed=is_signed)
    return b.reshape(flat, stored.shape)
