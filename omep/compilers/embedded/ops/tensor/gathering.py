"""Operators that read at indices. Every index is checked before any is used."""

from __future__ import annotations

from collections.abc import Sequence

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import as_size, cast, compute, constant, from_size
from omep.compilers.embedded.ir.expr import Compute, Expr, Load, Strided, loads, rewrite
from omep.compilers.embedded.ir.tensor import Tensor, replaced
from omep.compilers.embedded.ops.registry import Operation, Reads, operator
from omep.graph import symbolic as sym
from omep.graph.model import HALVES, DType
from omep.graph.symbolic import Size

#: If no more than one row in so many is gathered, only those rows are computed.
_FEW_ROWS = 4


def _unhoistable(b: Builder, x: Tensor) -> Tensor:
    """It changes along each axis that may be empty, so nothing is read if it has no elements."""
    is_spread = any(sym.lowest(n) <= 0 and a not in x.expr.axes for a, n in enumerate(x.shape))
    return b.copy(x) if is_spread else x


def checked_indices(
    b: Builder, indices: Tensor, size: Size, *, argument: bool = True, unless: Size = 0
) -> Tensor:
    """As int64 counted from the front. The run fails if one is out of range."""
    # What is checked must be what is used, so arithmetic on loaded values is done once.
    stored = _unhoistable(b, b.in_memory(indices) if indices.expr.children else indices)
    index, limit = cast(stored.expr, DType.INT64), from_size(size)
    in_range = compute(
        "and", compute("less_equal", from_size(-size), index), compute("less", index, limit)
    )
    message = "an index is out of bounds: it must be within [{}, {}]"
    b.require_all(
        Tensor(stored.shape, in_range), message, -size, size - 1, argument=argument, unless=unless
    )
    from_front = compute("where", compute("less", index, 0), compute("add", index, limit), index)
    return Tensor(stored.shape, from_front)


def shifted(view: Tensor, shift: Expr) -> Tensor:
    """The view, read at a further offset in elements."""
    return Tensor(view.shape, Load(view.buffer, view.load.at, shift))


def _readable_at(b: Builder, data: Tensor, axis: int, count: Size) -> Tensor:
    """The best form in which to read so many rows along an axis: a view, or plain arithmetic."""
    if b.is_constant(data):
        return b.in_memory(data)
    rows = sym.hint(data.shape[axis])
    is_plain = not data.expr.has_reduce and all(x.shift is None for x in loads(data.expr))
    if is_plain and _FEW_ROWS * sym.highest(count) <= rows:
        return data
    # The result will be wanted in ONNX's layout, and there may be less to turn now than then.
    is_growing = sym.highest(count) >= rows and axis == 0
    is_turned = data.innermost_axis() != max(data.expr.axes, default=None)
    return b.dense(data) if is_growing and is_turned else b.in_memory(data)


def gather(b: Builder, data: Tensor, indices: Tensor, axis: int) -> Tensor:
    match data.expr:
        case Compute(op="cast", children=(Load(shift=None) as stored,)) if (
            stored.dtype.bits <= data.dtype.bits
        ):
            # Only the rows that are read are converted, so a narrow table stays narrow.
            rows = gather(b, Tensor(data.shape, stored), indices, axis)
            return Tensor(rows.shape, cast(rows.expr, data.dtype))
    indices = checked_indices(b, indices, data.shape[axis])
    before, after = range(axis), range(axis + 1, data.rank)
    shape = (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :])
    spread = [*before, *[None] * indices.rank, *after]
    if (index := as_size(indices.expr)) is not None and sym.lowest(indices.count) > 0:
        return data.sliced(axis, index, 1).permuted(spread).broadcast_to(shape)
    data = _readable_at(b, data, axis, indices.count)
    placed = indices.permuted([*[None] * len(before), *range(indices.rank), *[None] * len(after)])

    def at_indices(node: Expr) -> Expr | None:
        at = node.at if isinstance(node, Load) else node
        if not isinstance(at, Strided):
            return None
        rows = Tensor(data.shape, node).permuted(spread).broadcast_to(shape)
        if axis not in at.axes:
            return rows.expr
        shift = compute("mul", placed.expr, from_size(at.strides[axis]))
        return (rows.map("add", shift) if node is at else shifted(rows, shift)).expr

    return Tensor(shape, rewrite(data.expr, at_indices))


@operator("Gather", reads=Reads.MEMORY, accepts=HALVES)
def lower_gather(b: Builder, op: Operation) -> Tensor:
    return gather(b, op[0], op[1], op.axis(op[0].rank, 0))


def require_within(b: Builder, indices: Tensor, data: Tensor, axis: int) -> None:
    """On all other axes, the indices may be no larger than the data."""
    if indices.rank != data.rank:
        raise UnsupportedError("the ranks of data and indices differ")
    for other in set(range(data.rank)) - {axis}:
        have, want = data.shape[other], indices.shape[other]
        message = "indices have size {}, data only {}"
        b.require(1 - sym.less(have, want), message, want, have, argument=True)


@operator("GatherElements", reads=Reads.MEMORY, accepts=HALVES)
def lower_gather_elements(b: Builder, op: Operation) -> Tensor:
    data = b.in_memory(op[0])
    axis = op.axis(data.rank, 0)
    require_within(b, op[1], data, axis)
    indices = checked_indices(b, op[1], data.shape[axis], argument=False)
    corner = data.restrided(indices.shape, lambda strides: replaced(strides, axis, 0))
    return shifted(corner, compute("mul", indices.expr, from_size(data.strides[axis])))


def tuple_offsets(
    b: Builder, data: Tensor, indices: Tensor, axes: Sequence[int], unless: Size = 0
) -> Tensor:
    """Where in the view each tuple points. A tuple is a row of indices, one for each axis."""
    indices = b.in_memory(indices)
    offsets = Tensor(indices.shape[:-1], from_size(0))
    for part, axis in enumerate(axes):
        column = indices.sliced(-1, part, 1).permuted(range(offsets.rank))
        index = checked_indices(b, column, data.shape[axis], unless=unless)
        offsets = index.map("mul", from_size(data.strides[axis])).map("add", offsets.expr)
    return offsets


@operator("GatherND", reads=Reads.MEMORY, accepts=HALVES)
def lower_gather_nd(b: Builder, op: Operation) -> Tensor:
    data, indices, batch = b.in_memory(op[0]), op[1], op.attribute("batch_dims", 0)
    depth = indices.shape[-1] if indices.rank > batch else None
    if not isinstance(depth, int) or batch + depth > data.rank:
        raise UnsupportedError("the length of an index is not static, or exceeds the rank")
    if batch == 1 and data.shape[0] != indices.shape[0]:
        # ORT lets one batch of data serve all.
        have, want = data.shape[0], indices.shape[0]
        fits = sym.either(sym.equal(have, 1), sym.equal(have, want))
        b.require(fits, "batch sizes differ: {} and {}", have, want, argument=True)
        data = data.broadcast_to(replaced(data.shape, 0, want))
    for axis in range(batch):
        b.require_equal(data.shape[axis], indices.shape[axis], "batch sizes", argument=True)
    # ORT does not look at the indices of an empty result.
    is_empty = sym.equal(sym.product(data.shape[batch + depth :]), 0)
    if is_empty == 1:
        return Tensor((*indices.shape[:-1], *data.shape[batch + depth :]), constant(data.dtype, 0))
    data = data if is_empty == 0 else _unhoistable(b, data)
    offsets = tuple_offsets(b, data, indices, range(batch, batch + depth), is_empty)
    outer, rest = offsets.shape, range(batch + depth, data.rank)
    shift = offsets.permuted([*range(len(outer)), *[None] * len(rest)]).expr
    spread = data.permuted([*range(batch), *[None] * (len(outer) - batch), *rest])
    shape = (*outer, *data.shape[batch + depth :])
    return shifted(spread.restrided(shape, lambda strides: strides), shift)
