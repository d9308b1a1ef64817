"""Rotary position embeddings."""

from __future__ import annotations

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import compute
from omep.compilers.embedded.ir.tensor import Tensor, empty, position
from omep.compilers.embedded.ops.nn.attention import join_heads, split_heads
from omep.compilers.embedded.ops.registry import MICROSOFT, Operation, Reads, operator
from omep.compilers.embedded.ops.tensor.gathering import gather
from omep.graph import symbolic as sym
from omep.graph.model import DType


def _rows_at(b: Builder, table: Tensor, positions: Tensor) -> Tensor:
    if table.rank != 2 or positions.rank != 2:
        raise UnsupportedError("the tables or the positions are no matrices")
    b.require_all(positions.map("less", 0).map("not"), "a position is negative", argument=True)
    return gather(b, table, positions, 0)


def _rotate(b: Builder, op: Operation, heads: int, cos: Tensor, sin: Tensor) -> Tensor:
    """The tables are [batch, length, angle]."""
    op.require_types(DType.FLOAT32)
    x = b.in_memory(split_heads(b, op[0], heads))
    batch, _, length, size = x.shape
    if not isinstance(size, int):
        raise UnsupportedError("the size of a head is not static")
    turned = op.attribute("rotary_embedding_dim", 0) or size
    if not 0 < turned <= size or turned % 2:
        raise UnsupportedError("the rotation does not fit the size of a head")
    half = turned // 2
    for table in (cos, sin):
        if table.rank != 3:
            raise UnsupportedError("a table has not three axes")
        for have, want in zip(table.shape, (batch, length, half), strict=True):
            b.require_equal(have, want, "the sizes of a table and of the input", argument=True)
    c, s = (table.arranged([0, None, 1, 2]).expr for table in (cos, sin))

    def part(whole: Tensor, which: int) -> Tensor:
        if op.attribute("interleaved", 0):
            return whole.sliced(3, which, half, 2)
        return whole.sliced(3, which * half, half)

    result = empty(x.dtype, x.shape, [*(axis for axis in x.memory_order() if axis != 3), 3])
    real, imaginary = part(x, 0), part(x, 1)
    b.store(part(result, 0), real.map("mul", c).map("sub", compute("mul", imaginary.expr, s)))
    b.store(part(result, 1), imaginary.map("mul", c).map("add", compute("mul", real.expr, s)))
    if turned < size:
        b.store(result.sliced(3, turned, size - turned), x.sliced(3, turned, size - turned))
    return join_heads(b, result) if op[0].rank == 3 else result


@operator("RotaryEmbedding", reads=Reads.MEMORY)
def lower_rotary_embedding(b: Builder, op: Operation) -> Tensor:
    cos, sin = op[1], op[2]
    if (positions := op.optional(3)) is not None:
        cos, sin = _rows_at(b, cos, positions), _rows_at(b, sin, positions)
    return _rotate(b, op, op.attribute("num_heads", 0), cos, sin)


@operator("RotaryEmbedding", reads=Reads.MEMORY, domain=MICROSOFT)
def lower_microsoft_rotary_embedding(b: Builder, op: Operation) -> Tensor:
    x, positions = op[0], op[1]
    if x.rank < 3 or op[2].rank != 2 or op.attribute("is_packed_batching", 0):
        raise UnsupportedError("packed batches and other ranks are not supported")
    heads, size = op.attribute("num_heads", 0), 2 * op[2].shape[1]
    if x.rank == 3 and not op.attribute("rotary_embedding_dim", 0):
        quotient = sym.exact_quotient(x.shape[2], size)
        heads = quotient if isinstance(quotient, int) else 0
    if positions.rank < 2 and positions.count == 1:
        # One number is the position of the first token.
        shape = (x.shape[0], x.shape[-2])
        positions = position(shape, 1).map("add", positions.broadcast_to(shape).expr)
    elif not isinstance(positions.count, int) and positions.rank < 2:
        raise UnsupportedError("the form of the positions is not static")
    return _rotate(b, op, heads, _rows_at(b, op[2], positions), _rows_at(b, op[3], positions))
