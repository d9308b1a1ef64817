"""Rotary position embeddings."""

from __future__ import annotations

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import compute
from omep.compilers.embedded.ir.tensor import Tensor, empty, position
from omep.compilers.embedded.ops.nn.attention import join_heads, require_sizes, split_heads
from omep.compilers.embedded.ops.registry import MICROSOFT, Operation, Reads, operator
from omep.compilers.embedded.ops.tensor.gathering import gather
from omep.graph import symbolic as sym
from omep.graph.model import DType


def rows_at(b: Builder, table: Tensor, positions: Tensor) -> Tensor:
    """The rows of a table of cosines or sines, stored once for all layers."""
    if table.rank != 2 or positions.rank != 2:
        raise UnsupportedError("the tables or the positions are no matrices")
    b.require_all(positions.map("less", 0).map("not"), "a position is negative", argument=True)
    return b.dense(gather(b, table, positions, 0))


def _signed(b: Builder, sin: Tensor) -> Tensor:
    """[batch, length, 2, angle]: minus the sines, and the sines."""
    both = sin.permuted([0, 1, None, 2]).broadcast_to((*sin.shape[:2], 2, sin.shape[2]))
    is_first = position(both.shape, 2).map("equal", 0).expr
    return b.dense(Tensor(both.shape, compute("where", is_first, both.map("neg").expr, both.expr)))


def rotate(b: Builder, x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Tensor:
    """Of [batch, head, length, size], by tables of [batch, length, angle] that fit it."""
    x, half, size = b.in_memory(x), cos.shape[2], x.shape[3]
    result = empty(x.dtype, x.shape, [*(axis for axis in x.memory_order() if axis != 3), 3])
    if interleaved:
        c, s = (table.permuted([0, None, 1, 2]).expr for table in (cos, sin))
        for own, combine in enumerate(("sub", "add")):
            cross = x.sliced(3, 1 - own, half, 2).map("mul", s)
            turned = x.sliced(3, own, half, 2).map("mul", c).map(combine, cross.expr)
            b.store(result.sliced(3, own, half, 2), turned)
    else:
        shape = (*x.shape[:3], 2, half)
        place, halves = (y.sliced(3, 0, 2 * half).regrouped(shape) for y in (result, x))
        signed = b.once(_signed, sin).permuted([0, None, 1, 2, 3])
        cross = halves.sliced(3, 1, 2, -1).map("mul", signed.expr)
        straight = halves.map("mul", cos.permuted([0, None, 1, None, 2]).expr)
        b.store(place, straight.map("add", cross.expr))
    if (rest := size - 2 * half) != 0:
        b.store(result.sliced(3, 2 * half, rest), x.sliced(3, 2 * half, rest))
    return result


def _rotate(b: Builder, op: Operation, heads: int, cos: Tensor, sin: Tensor) -> Tensor:
    op.require_types(DType.FLOAT32)
    x = split_heads(b, op[0], heads)
    batch, _, length, size = x.shape
    if not isinstance(size, int):
        raise UnsupportedError("the size of a head is not static")
    turned = op.attribute("rotary_embedding_dim", 0) or size
    if not 0 < turned <= size or turned % 2:
        raise UnsupportedError("the rotation does not fit the size of a head")
    cos, sin = (require_sizes(b, t, (batch, length, turned // 2), "a table") for t in (cos, sin))
    result = rotate(b, x, cos, sin, interleaved=bool(op.attribute("interleaved", 0)))
    return join_heads(b, result) if op[0].rank == 3 else result


@operator("RotaryEmbedding", reads=Reads.MEMORY)
def lower_rotary_embedding(b: Builder, op: Operation) -> Tensor:
    cos, sin = op[1], op[2]
    if (positions := op.optional(3)) is not None:
        cos, sin = rows_at(b, cos, positions), rows_at(b, sin, positions)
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
    return _rotate(b, op, heads, rows_at(b, op[2], positions), rows_at(b, op[3], positions))
