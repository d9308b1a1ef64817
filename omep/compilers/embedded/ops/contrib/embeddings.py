"""EmbedLayerNormalization, with tables of floats or of bytes."""

from __future__ import annotations

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import cast, constant, from_size
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.ops.math.reductions import mean
from omep.compilers.embedded.ops.nn.attention import require_sizes
from omep.compilers.embedded.ops.nn.normalization import inverse_root_mean_square, scale_and_shift
from omep.compilers.embedded.ops.quantization.linear import quantized
from omep.compilers.embedded.ops.registry import MICROSOFT, Operation, Reads, operator
from omep.compilers.embedded.ops.tensor.gathering import gather
from omep.graph import symbolic as sym
from omep.graph.model import DType

_IDS, _SEGMENT_IDS, _WORDS, _POSITIONS, _SEGMENTS, _GAMMA, _BETA, _MASK, _POSITION_IDS = range(9)
#: How far after a quantized input its scale and its zero point come.
_TO_SCALE, _TO_ZERO = 6, 11


def _is_quantized(op: Operation) -> bool:
    return op.type == "QEmbedLayerNormalization"


def _real(b: Builder, op: Operation, at: int, x: Tensor) -> Tensor:
    """Some values of an input, as float32."""
    if not _is_quantized(op):
        op.require_types(DType.FLOAT32, position=at)
        return x
    scale, zero = op[at + _TO_SCALE], op[at + _TO_ZERO]
    if scale.count != 1 or zero.count != 1:
        raise UnsupportedError("a table has several scales")
    return quantized(b, x, scale, zero, 0).real


def _rows(b: Builder, op: Operation, at: int, ids: Tensor | None) -> Tensor:
    """A table's rows over [batch, length, hidden]. Without ids, those of the positions."""
    (batch, length), hidden = op[_IDS].shape, op[_WORDS].shape[1]
    table = require_sizes(b, op[at], (*op[at].shape[:1], hidden), "a table")
    count = table.shape[0]
    if ids is None:
        fits = sym.either(1 - sym.less(count, length), sym.equal(batch, 0))
        b.require(fits, "{} tokens exceed the table's {} positions", length, count, argument=True)
        rows = table.sliced(0, 0, length).broadcast_to((batch, length, hidden))
    else:
        is_known = (
            ids.map("less", 0)
            .map("not")
            .map("and", ids.map("less", from_size(count, ids.dtype)).expr)
        )
        b.require_all(is_known, "an id is not from 0 to {}", count - 1, argument=True)
        rows = gather(b, table, ids, 0)
    return _real(b, op, at, rows)


def _real_tokens(b: Builder, op: Operation) -> Tensor:
    shape, mask = op[_IDS].shape, op.optional(_MASK)
    if mask is None:
        return Tensor(shape[:1], constant(DType.INT32, 0))
    is_real = require_sizes(b, mask, shape, "the mask").map("equal", 1)
    return b.reduce("add", Tensor(shape, cast(is_real.expr, DType.INT32)), [1]).permuted([0])


@operator(
    "EmbedLayerNormalization", "QEmbedLayerNormalization", reads=Reads.MEMORY, domain=MICROSOFT
)
def lower_embed_layer_norm(b: Builder, op: Operation) -> list[Tensor]:
    if op[_IDS].rank != 2 or op[_WORDS].rank != 2:
        raise UnsupportedError("the ids or the table of words are no matrix")
    shape = op[_IDS].shape
    positions = None if _is_quantized(op) else op.optional(_POSITION_IDS)
    if positions is not None:
        positions = require_sizes(b, positions, (*positions.shape[:1], shape[1]), "position_ids")
        positions = b.broadcast_one_way(positions, shape)
    total = _rows(b, op, _WORDS, op[_IDS]).map("add", _rows(b, op, _POSITIONS, positions).expr)
    if (segments := op.optional(_SEGMENT_IDS)) is not None:
        segments = require_sizes(b, segments, shape, "segment_ids")
        total = total.map("add", _rows(b, op, _SEGMENTS, segments).expr)
    if op.wants(2):
        total = b.dense(total)

    centred = total.map("sub", mean(b, total, [2]).expr)
    inverse = inverse_root_mean_square(b, centred, [2], op.attribute("epsilon", 1e-12))
    gamma, beta = (
        b.in_memory(_real(b, op, at, require_sizes(b, op[at], total.shape[2:], name)))
        for at, name in ((_GAMMA, "gamma"), (_BETA, "beta"))
    )
    result = scale_and_shift(b, centred.map("mul", inverse.expr), gamma, beta)
    return [result, _real_tokens(b, op), total]
