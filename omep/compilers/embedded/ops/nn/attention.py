"""The Attention operator, from the products and the softmax that the attention pass fuses."""

from __future__ import annotations

import math

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import cast, compute, constant, from_size
from omep.compilers.embedded.ir.tensor import Shape, Tensor, position
from omep.compilers.embedded.ops.linalg.matmul import matmul
from omep.compilers.embedded.ops.math.positions import diagonal_number
from omep.compilers.embedded.ops.nn.normalization import softmax
from omep.compilers.embedded.ops.registry import Operation, Reads, operator
from omep.compilers.embedded.ops.tensor.slicing import concatenate
from omep.graph import symbolic as sym
from omep.graph.model import DType
from omep.graph.symbolic import Size

#: What ORT adds to a masked score. A row that has nothing greater gives zeros.
_MASKED = constant(DType.FLOAT32, -3.4028234663852886e38)


def split_heads(b: Builder, x: Tensor, heads: int) -> Tensor:
    """From [batch, length, hidden] to [batch, head, length, size]. Four axes stay as they are."""
    if x.rank == 4:
        return x
    if x.rank != 3 or heads <= 0:
        raise UnsupportedError("an input has neither four axes, nor three and a number of heads")
    size = sym.floordiv(x.shape[2], heads)
    b.require_equal(size * heads, x.shape[2], "the heads' total and the hidden size")
    return b.reshape(x, (*x.shape[:2], heads, size)).swapped(1, 2)


def join_heads(b: Builder, x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return b.reshape(x.swapped(1, 2), (batch, length, heads * size))


def _given_mask(b: Builder, mask: Tensor, scores: Shape) -> Tensor:
    if not 2 <= mask.rank <= 4 or mask.dtype not in (DType.BOOL, DType.FLOAT32):
        raise UnsupportedError("the mask's rank or type is not supported")
    for axis in (-2, -1):
        b.require_equal(mask.shape[axis], scores[axis], "the sizes of the mask and the scores")
    mask = mask.arranged([*[None] * (4 - mask.rank), *range(mask.rank)])
    mask = mask.restrided((*mask.shape[:2], *scores[2:]), lambda strides: strides)
    if mask.dtype == DType.BOOL:
        return Tensor(mask.shape, compute("where", mask.expr, 0, _MASKED))
    return mask


def _bias(b: Builder, op: Operation, scores: Shape, past: Size) -> Tensor | None:
    """What is added to the scores, with size 1 on the axes along which it stays the same."""
    mask, lengths, matrix = op.optional(3), op.optional(6), (1, 1, *scores[2:])
    bias = Tensor(matrix, constant(DType.FLOAT32, 0))
    if mask is not None:
        bias = _given_mask(b, mask, scores)
    # In ORT, a single query that follows a past sees every key.
    sees_all = sym.equal(scores[2], 1) * sym.less(0, past)
    offset = Tensor((), from_size(sym.select(sees_all, scores[3], past)))
    hidden = []
    if lengths is not None:
        if lengths.rank != 1 or op.optional(4) is not None:
            raise UnsupportedError("nonpad_kv_seqlen is no vector, or comes with a past")
        b.require_equal(lengths.shape[0], scores[0], "the numbers of lengths and of sequences")
        b.require_all(lengths.map("less", 0).map("not"), "a length is negative")
        b.require_all(lengths.map("less_equal", from_size(scores[3])), "a length is too large")
        lengths = lengths.restrided(scores[:1], lambda old: old).arranged([0, None, None, None])
        offset = lengths.map("sub", from_size(scores[2]))
        hidden.append(("less_equal", lengths, position(matrix, 3)))
    if op.attribute("is_causal", 0) == 1:
        hidden.append(("less", offset, Tensor(matrix, diagonal_number(matrix))))
    for test, limit, place in hidden:
        is_hidden = b.elementwise(lambda *xs, test=test: compute(test, *xs), limit, place)
        bias = b.elementwise(lambda flag, x: compute("where", flag, _MASKED, x), is_hidden, bias)
    return b.in_memory(bias) if hidden or mask is not None else None


def _rows_in_use(b: Builder, bias: Tensor) -> Tensor:
    is_open = bias.map("less_equal", _MASKED).map("not")
    count = b.reduce("max", Tensor(bias.shape, cast(is_open.expr, DType.INT32)), [3])
    return b.in_memory(count).map("equal", 0).map("not")


@operator("Attention", reads=Reads.MEMORY)
def lower_attention(b: Builder, op: Operation) -> list[Tensor]:
    if op.opset >= 25:
        raise UnsupportedError("from opset 25 on, ORT expands it, and the parts are compiled")
    for operand in range(3):
        op.require_types(DType.FLOAT32, position=operand)
    q = split_heads(b, op[0], op.attribute("q_num_heads", 0))
    k, v = (split_heads(b, op[i], op.attribute("kv_num_heads", 0)) for i in (1, 2))
    past: Size = 0
    if op.optional(4) is not None or op.optional(5) is not None:
        if op[4].rank != 4 or op[5].rank != 4:
            raise UnsupportedError("the past has not four axes")
        past, k, v = op[4].shape[2], concatenate(b, [op[4], k], 2), concatenate(b, [op[5], v], 2)
    (batch, heads, queries, size), (_, shared, keys, _) = q.shape, k.shape
    for x in (k, v):
        for have, want in zip(x.shape[:3], (batch, shared, keys), strict=True):
            b.require_equal(have, want, "the sizes of queries, keys and values")
    b.require(sym.less(0, q.count * keys * v.shape[3]), "an input is empty")
    group = sym.floordiv(heads, shared)
    b.require_equal(group * shared, heads, "the query heads and a multiple of the key heads")
    if not isinstance(size, int) or not isinstance(group, int):
        raise UnsupportedError("the number or the size of the heads is not static")

    shape = (batch, heads, queries, keys)

    def grouped(x: Tensor) -> Tensor:
        """The heads that share keys get an axis of their own."""
        x = b.broadcast_one_way(x, (batch, heads, *x.shape[2:]))
        return b.reshape(x, (batch, shared, group, *x.shape[2:]))

    def for_each_group(x: Tensor) -> Tensor:
        x = x.restrided((batch, shared, keys, x.shape[3]), lambda strides: strides)
        return x.arranged([0, 1, None, 2, 3])

    scores = matmul(b, grouped(q), for_each_group(k).swapped(-1, -2))
    stages = [scores := scores.map("mul", op.attribute("scale", 1 / math.sqrt(size)))]
    if (cap := op.attribute("softcap", 0.0)) > 0:
        scores = scores.map("div", cap).map("tanh").map("mul", cap)
    stages.append(scores)
    if (bias := _bias(b, op, shape, past)) is not None:
        scores = scores.map("add", grouped(bias).expr)
    stages += [scores, softmax(b, scores, [4])]
    result = matmul(b, stages[3], for_each_group(v))
    if bias is not None and (op.optional(3) is not None or op.optional(6) is not None):
        is_used = grouped(_rows_in_use(b, bias)).expr
        result, stages[3] = (
            Tensor(x.shape, compute("where", is_used, x.expr, 0)) for x in (result, stages[3])
        )
    result = b.reshape(result, (*shape[:3], v.shape[3]))
    results = [join_heads(b, result) if op[0].rank == 3 else result, k, v]
    if op.wants(3):
        results.append(b.reshape(stages[op.attribute("qk_matmul_output_mode", 0)], shape))
    return results
