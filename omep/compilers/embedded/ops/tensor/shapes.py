"""Operators that read a shape, or give the same elements another."""

from __future__ import annotations

from omep.compilers.embedded.builder import Builder, UnsupportedError, storing_cost
from omep.compilers.embedded.ir.arithmetic import cast, compute, constant, from_size, has_function
from omep.compilers.embedded.ir.tensor import Tensor, empty, position
from omep.compilers.embedded.ops.registry import COMPUTED, Operation, Reads, normal_axes, operator
from omep.graph import symbolic as sym
from omep.graph.model import HALVES, DType
from omep.graph.symbolic import Size


@operator("Shape", reads=Reads.SHAPE, accepts=HALVES)
def lower_shape(b: Builder, op: Operation) -> Tensor:
    sizes = op[0].shape[op.attribute("start", 0) : op.attribute("end")]
    result = empty(DType.INT64, (len(sizes),))
    for index, size in enumerate(sizes):
        b.store(result.sliced(0, index, 1), Tensor((1,), from_size(size)))
    return result


@operator("Size", reads=Reads.SHAPE, accepts=HALVES)
def lower_size(b: Builder, op: Operation) -> Tensor:
    return Tensor((), from_size(op[0].count))


@operator("Identity", accepts=HALVES)
def lower_identity(b: Builder, op: Operation) -> Tensor:
    return op[0]


@operator("Dropout")
def lower_dropout(b: Builder, op: Operation) -> list[Tensor]:
    training = op.optional(2)
    if training is not None and any(b.numbers(training, "training_mode")):
        raise UnsupportedError("dropout in training mode is random")
    return [op[0], Tensor(op[0].shape, constant(DType.BOOL, True))] if op.opset >= 12 else [op[0]]


@operator("Reshape", accepts=HALVES)
def lower_reshape(b: Builder, op: Operation) -> Tensor:
    x, asked = op[0], b.sizes(op[1])
    if not op.attribute("allowzero", 0):
        asked = [_zero_copies(b, x, axis, size) for axis, size in enumerate(asked)]
    for size in asked:
        b.require(1 - sym.less(size, -1), "a size is below -1: {}", size)
    is_open = [sym.less(size, 0) for size in asked]
    b.require(sym.less(sum(is_open), 2), "more than one size is -1")
    given = [
        sym.select(flag, 1, sym.maximum(size, 0)) for flag, size in zip(is_open, asked, strict=True)
    ]
    b.require(sym.fits(given), "the result is too large")
    known = sym.product(given)
    rest = sym.maximum(sym.floordiv(x.count, known), 0)
    is_clear = sym.either(1 - sum(is_open), sym.unequal(known, 0))
    if sum(is_open) == 1 and not isinstance(known, int):
        b.divisors.append(known)
    if op.attribute("allowzero", 0) and is_clear != 1:
        # Beside a size of 0, ORT finds the -1 from the sizes that are not 0.
        have, want = (sym.product(sym.maximum(n, 1) for n in sizes) for sizes in (x.shape, given))
        if sym.exact_quotient(x.count, known) is None:
            rest = sym.select(is_clear, rest, sym.floordiv(have, want))
        is_clear = sym.either(is_clear, sym.equal(have, want * rest))
    b.require(is_clear, "-1 is ambiguous beside size 0")
    shape = [sym.select(flag, rest, size) for flag, size in zip(is_open, given, strict=True)]
    b.require_equal(x.count, sym.product(shape), "element counts")
    return b.reshape(x, shape)


def _zero_copies(b: Builder, x: Tensor, axis: int, size: Size) -> Size:
    """A size of 0 stands for the input's size on that axis."""
    is_zero = sym.equal(size, 0)
    if axis >= x.rank:
        b.require(1 - is_zero, "size 0 has no input axis to copy")
        return size
    if sym.broadcast_members(size) <= sym.broadcast_members(x.shape[axis]):
        # If it is 0, then so is what it was broadcast to.
        return size
    if isinstance(size, int) or sym.exact_quotient(x.count, size) is None:
        return sym.select(is_zero, x.shape[axis], size)
    # The size is a factor of the input's count, so it is 0 only if the input is empty. Copying a
    # different size then would make every later layer's shapes unrelated to the earlier ones.
    if sym.exact_quotient(x.shape[axis], size) is None:
        copies_zero = sym.either(1 - is_zero, sym.equal(x.shape[axis], 0))
        b.require(copies_zero, "size 0 would copy size {} of an empty input", x.shape[axis])
    return size


@operator("Flatten", accepts=HALVES)
def lower_flatten(b: Builder, op: Operation) -> Tensor:
    x, axis = op[0], op.attribute("axis", 1)
    return b.reshape(x, (sym.product(x.shape[:axis]), sym.product(x.shape[axis:])))


@operator("Unsqueeze", accepts=HALVES)
def lower_unsqueeze(b: Builder, op: Operation) -> Tensor:
    axes = op.integers(b, "axes", 1) or []
    rank = op[0].rank + len(axes)
    new, old = normal_axes(axes, rank), iter(range(op[0].rank))
    return op[0].permuted([None if axis in new else next(old) for axis in range(rank)])


@operator("Squeeze", accepts=HALVES)
def lower_squeeze(b: Builder, op: Operation) -> Tensor:
    x, axes = op[0], op.integers(b, "axes", 1)
    if not axes:
        if sym.atoms_in(x.shape):
            raise UnsupportedError("without axes, the rank depends on dynamic sizes")
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
    axes = normal_axes(axes, x.rank)
    for axis in axes:
        b.require(sym.equal(x.shape[axis], 1), "an axis has size {}, not 1", x.shape[axis])
    return x.permuted([axis for axis in range(x.rank) if axis not in axes])


@operator("Transpose", accepts=HALVES)
def lower_transpose(b: Builder, op: Operation) -> Tensor:
    order = op.attribute("perm") or range(op[0].rank)[::-1]
    if sorted(order) != list(range(op[0].rank)):
        raise UnsupportedError("perm is no permutation of the axes")
    x = op[0]
    moved = [axis for axis in order if x.shape[axis] != 1]
    others = ([axis for axis in moved if axis != one] for one in moved)
    if moved and moved[-1] != max(moved) and all(rest != sorted(rest) for rest in others):
        # ORT is fast only at moving one axis. Otherwise it finds each element by itself.
        b.gain += 2 * storing_cost(x) * min(32 / x.dtype.bits, 1)
    return x.permuted(order)


@operator("Expand", accepts=HALVES)
def lower_expand(b: Builder, op: Operation) -> Tensor:
    shape = b.broadcast_shape(op[0].shape, b.require_shape(b.sizes(op[1])))
    is_costly = op[0].expr.has_reduce or has_function(op[0].expr)
    return (b.in_memory(op[0]) if is_costly else op[0]).broadcast_to(b.require_shape(shape))


@operator("ConstantOfShape")
def lower_constant_of_shape(b: Builder, op: Operation) -> Tensor:
    shape = b.require_shape(b.sizes(op[0]))
    if "value" not in op.node.attributes:
        return Tensor(shape, constant(DType.FLOAT32, 0))
    value = op.attribute("value")
    if value is None or DType.of(value) not in COMPUTED | HALVES:
        raise UnsupportedError("the value's type is not supported")
    return Tensor(shape, constant(DType.of(value), value.item()))


@operator("Range")
def lower_range(b: Builder, op: Operation) -> Tensor:
    dtype = op[0].dtype
    start, limit, delta = (b.reshape(op[i], ()) for i in range(3))
    if dtype.is_float:
        b.require_all(delta.map("equal", 0).map("not"), "delta is 0", argument=True)
        wide = [cast(x.expr, DType.FLOAT64) for x in (start, limit, delta)]
        span = compute("div", compute("sub", wide[1], wide[0]), wide[2])
        (length,) = b.sizes(Tensor((), cast(compute("ceil", span), DType.INT64)))
    else:
        (first,), (end,), (step,) = b.sizes(start), b.sizes(limit), b.sizes(delta)
        b.require(sym.unequal(step, 0), "delta is 0", argument=True)
        length = -sym.floordiv(first - end, step)
    shape = b.require_shape([sym.maximum(length, 0)])
    steps = Tensor(shape, cast(position(shape, 0).expr, dtype))
    return b.elementwise(
        lambda i, a, d: compute("add", compute("mul", i, d), a), steps, start, delta
    )
