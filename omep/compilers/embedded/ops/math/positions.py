"""Operators that compare positions, or find them."""

from __future__ import annotations

from collections.abc import Sequence

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import cast, compute, from_size
from omep.compilers.embedded.ir.expr import Expr
from omep.compilers.embedded.ir.tensor import Tensor, position, replaced
from omep.compilers.embedded.ops.math.elementwise import element_type, is_nan
from omep.compilers.embedded.ops.math.reductions import finish_reduction
from omep.compilers.embedded.ops.registry import Operation, Reads, operator
from omep.graph import symbolic as sym
from omep.graph.model import HALVES, DType
from omep.graph.symbolic import Size


def diagonal_number(shape: Sequence[Size]) -> Expr:
    """How far each element of a stack of matrices lies to the right of the main diagonal."""
    if len(shape) < 2:
        raise UnsupportedError("the input is no matrix")
    return compute("sub", position(shape, -1).expr, position(shape, -2).expr)


@operator("Trilu", accepts=HALVES)
def lower_trilu(b: Builder, op: Operation) -> Tensor:
    x, given = op[0], op.optional(1)
    offsets = [0] if given is None else b.sizes(given)
    if len(offsets) != 1:
        raise UnsupportedError("k is not one number")
    if x.rank and sym.highest(x.shape[-1]) < b.target.lanes:
        # The vectors are part empty, where ORT copies the whole tensor at once.
        b.expect_loss(x, 1)
    sides = from_size(offsets[0]), diagonal_number(x.shape)
    is_kept = compute("less_equal", *(sides if op.attribute("upper", 1) else sides[::-1]))
    return Tensor(x.shape, compute("where", is_kept, x.expr, 0))


@operator("EyeLike", reads=Reads.SHAPE)
def lower_eye_like(b: Builder, op: Operation) -> Tensor:
    is_one = compute("equal", diagonal_number(op[0].shape), op.attribute("k", 0))
    return Tensor(op[0].shape, cast(is_one, element_type(op.attribute("dtype", op[0].dtype))))


@operator("OneHot", reads=Reads.MEMORY)
def lower_one_hot(b: Builder, op: Operation) -> Tensor:
    op.require_types(DType.INT64, DType.INT32)
    indices, values, axis = op[0], op[2], op.axis(op[0].rank + 1, -1)
    if op[1].count != 1 or values.shape != (2,):
        raise UnsupportedError("depth is not one number, or values are not two")
    (depth,) = b.sizes(Tensor(op[1].shape, cast(op[1].expr, DType.INT64)))
    b.require(sym.less(0, depth), "depth is {}", depth, argument=True)
    shape = b.require_shape((*indices.shape[:axis], depth, *indices.shape[axis:]))
    spread = indices.permuted([*range(axis), None, *range(axis, indices.rank)])
    index = cast(spread.expr, DType.INT64)
    index = compute(
        "where", compute("less", index, 0), compute("add", index, from_size(depth)), index
    )
    off, on = (values.sliced(0, i, 1).broadcast_to(shape).expr for i in range(2))
    is_hot = compute("equal", index, position(shape, axis).expr)
    return Tensor(shape, compute("where", is_hot, on, off))


def _extreme_position(b: Builder, x: Tensor, axis: int, extreme: str, *, last: bool) -> Tensor:
    """As in ORT, NaN wins if it comes first, and is passed over elsewhere."""
    x, size = b.in_memory(x), x.shape[axis]
    # Narrow positions take half the work.
    kind = DType.INT32 if sym.highest(size) < 2**31 else DType.INT64
    place = cast(position(x.shape, axis).expr, kind)
    best = b.reduce(f"{extreme}_number" if x.dtype.is_float else extreme, x, [axis])
    is_best = compute("equal", x.expr, best.expr)
    places = Tensor(x.shape, compute("where", is_best, place, from_size(0 if last else size, kind)))
    found = b.reduce("max" if last else "min", places, [axis])
    found = Tensor(found.shape, cast(found.expr, DType.INT64))
    if not x.dtype.is_float:
        return found
    first = b.reduce("max", x.sliced(axis, 0, sym.minimum(size, 1)), [axis])
    return Tensor(found.shape, compute("where", is_nan(first.expr), 0, found.expr))


@operator("ArgMax", "ArgMin", reads=Reads.MEMORY)
def lower_arg_extreme(b: Builder, op: Operation) -> Tensor:
    x, axis = op[0], op.axis(op[0].rank, 0)
    is_empty = sym.equal(sym.product(replaced(x.shape, axis, 1)), 0)
    b.require(sym.either(sym.less(0, x.shape[axis]), is_empty), "the axis is empty")
    inner = x.innermost_axis()
    least = (4 if inner == axis else 1) * b.target.lanes
    if inner is not None and sym.lowest(x.shape[inner]) < least:
        # The two passes pay only on long rows.
        b.expect_loss(x, 2)
    last = bool(op.attribute("select_last_index", 0))
    found = _extreme_position(b, x, axis, op.type.removeprefix("Arg").lower(), last=last)
    return finish_reduction(op, found, [axis])
