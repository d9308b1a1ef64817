"""What an operator's lowering uses to emit steps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

from omep.compilers.embedded.ir.arithmetic import (
    as_size,
    cast,
    constant,
    cost,
    has_function,
    value_at,
)
from omep.compilers.embedded.ir.expr import (
    Buffer,
    Const,
    Expr,
    Load,
    dot,
    full_loads,
    loads,
    rewrite,
)
from omep.compilers.embedded.ir.steps import Check, Loop, Read, Step, Weights
from omep.compilers.embedded.ir.symbols import READ
from omep.compilers.embedded.ir.tensor import (
    Shape,
    Tensor,
    dense_strides,
    empty,
    is_flag,
    replaced,
    stride_length,
)
from omep.compilers.embedded.target import Target
from omep.graph import symbolic as sym
from omep.graph.model import DType
from omep.graph.symbolic import Size

#: A reduction down very long columns is cut into blocks of so many rows, for the threads.
_ROWS_AT_ONCE = 512

#: Lanes this many elements apart, as a pixel's colours are, still share their cache lines.
SHORT_STRIDE = 4
#: So many elements repay a transposed copy.
WORTH_TURNING = 4096
#: Shorter rows of bytes do not fill the transposing kernel's vectors.
_BYTES_TURNED_AT_ONCE = 16
#: Arithmetic of this cost takes no longer than loading its result from a distant cache.
_CHEAP_TO_REPEAT = 6
#: The loss to expect where ORT's kernel is as fast: enough to decline what gains nothing else.
TIE = 0.2


Made = TypeVar("Made")


class UnsupportedError(Exception):
    """The embedded compiler declines a node. The message is the reason in the report."""


def storing_cost(x: Tensor) -> float:
    """Microseconds to write a tensor and read it back, at typical sizes."""
    return sym.typical_count(x.shape) * x.dtype.numpy.itemsize * 1e-4


def _has_only_bytes(x: Tensor) -> bool:
    return all(node.dtype.bits == 8 for node in (x.expr, *loads(x.expr)))


def _is_turned(x: Tensor, axis: int | None) -> bool:
    """Whether neighbours along the axis lie far apart in an operand of full size."""
    return axis is not None and any(
        stride_length(load.at.strides[axis]) > SHORT_STRIDE for load in full_loads(x.expr)
    )


def _may_be_ragged(length: Size, lanes: int) -> bool:
    """Whether a row may be just a few vectors, so that combining their lanes is half the work."""
    return sym.highest(length) > lanes and sym.lowest(length) < 4 * lanes


def _step_along(load: Load, axis: int, shape: Shape) -> int:
    """How far apart its elements lie. Those that indices choose are a contiguous run apart."""
    if load.shift is not None and axis in load.shift.axes:
        runs = (size for size, stride in zip(shape, load.at.strides, strict=True) if stride == 1)
        return stride_length(next(runs, 0))
    stride = load.at.strides[axis]
    # Lanes are shuffled into place only if their distance is known.
    return stride_length(stride) * (
        1 if isinstance(stride, int) or is_flag(stride) else SHORT_STRIDE
    )


class Builder:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.steps: list[Step] = []
        #: The operator being lowered, for error messages.
        self.op_type = ""
        #: Microseconds that the node being lowered should save over ORT. Lowerings add to it.
        self.gain = 0.0
        #: While a convolution or a pool is lowered: whether another one comes after it.
        self.has_later_layers = False
        #: What a Reshape divided by, to find its -1.
        self.divisors: list[Size] = []
        #: For the result of a broadcast, the size that later operators require it to be.
        self.settled: Mapping[Size, Size] = {}
        #: For a result that is a tensor with zeros around it: that tensor, and the widths.
        self.unpadded: dict[Tensor, tuple[Tensor, Sequence[tuple[Size, Size]]]] = {}
        #: For a matrix that was dequantized block by block: its narrow form, as a right side.
        self.dequantized: dict[Tensor, Weights] = {}
        #: Values that are computed where they are used, and have more than one use.
        self.reused: set[Tensor] = set()
        #: The gains that were counted for not storing values, which storing them takes back.
        self.spared: dict[Expr, float] = {}
        #: The last step that wrote each buffer.
        self.writers: dict[Buffer, Step] = {}
        #: The buffers whose values depend on more than weights.
        self.varying: set[Buffer] = set()
        self._stored: dict[Tensor, Tensor] = {}
        self._made: dict[Hashable, Any] = {}
        self._read: dict[Tensor, Size] = {}
        self._checked: set[Size] = set()

    def emit(self, step: Step) -> None:
        self.steps.append(step)
        self.writers.update(dict.fromkeys(step.writes(), step))
        if not all(map(self.is_constant, step.sources())):
            self.varying.update(step.writes())

    def expect_loss(self, x: Tensor, passes: float) -> None:
        """ORT's own kernel is, or may be, faster by the time of so many passes over the tensor."""
        if not self.is_constant(x):
            self.gain -= passes * storing_cost(x)

    def is_constant(self, x: Tensor) -> bool:
        """Whether its values follow from weights alone. For estimates: a pass has the last word."""
        buffers = (load.buffer for load in loads(x.expr))
        return all(buffer.input is None and buffer not in self.varying for buffer in buffers)

    def follows_kernel(self, x: Tensor) -> bool:
        """Whether it is computed from a result of its own size, and so may be an epilogue."""
        return any(load.buffer in self.varying for load in full_loads(x.expr))

    def once(self, make: Callable[..., Made], *arguments: Hashable) -> Made:
        """``make(self, *arguments)``, or what that gave before, as when weights are shared."""
        if (key := (make, *arguments)) not in self._made:
            self._made[key] = make(self, *arguments)
        made: Made = self._made[key]
        return made

    def store(self, target: Tensor, value: Tensor) -> None:
        """Fill a view of a new buffer."""
        self.emit(Loop(target, value))
        if not self.follows_kernel(value):
            self.gain -= self.spared.pop(value.expr, 0)
        if cost(value.expr) and _has_only_bytes(value):
            # A vector has as few lanes for bytes as for floats, where ORT fills its registers.
            self.expect_loss(value, 1)
        if value.is_view or value.dtype == DType.BOOL or _is_turned(value, target.innermost_axis()):
            # ORT copies, compares and transposes as fast.
            self.expect_loss(value, TIE)
        for index in value.indices() or ():
            offset = target.load.at.offset + dot(target.strides, index)
            if isinstance(offset, int) and (element := value_at(value.expr, index)):
                target.buffer.known[offset] = element

    def copy(self, x: Tensor, order: Sequence[int] | None = None) -> Tensor:
        """The tensor in a new buffer, with its axes lying in this order."""
        copy = empty(x.dtype, x.shape, order)
        if order == x.memory_order():
            self.store(copy, x)
        else:
            self.store_turned(copy, x)
        return copy

    def store_turned(self, target: Tensor, x: Tensor) -> None:
        """As ``store``, for a target whose rows may run across those of the value."""
        axis = target.innermost_axis()
        if axis is not None and axis != x.innermost_axis():
            widest = full_loads(x.expr) or loads(x.expr)
            indices = {i for load in loads(x.expr) if load.shift for i in loads(load.shift)}
            matrices = (y for y in loads(x.expr) if len(y.axes) > 1 and y not in indices)
            steps = (_step_along(load, axis, x.shape) for load in (*widest, *matrices))
            is_apart = min(filter(None, steps), default=0) > SHORT_STRIDE
            if is_apart and not self._turns_operand(x, axis):
                # Compute along the operands' own rows, and then only transpose.
                x = self.in_memory(x)
        self.store(target, x)

    def _turns_operand(self, x: Tensor, axis: int) -> bool:
        """Whether to transpose its one large operand first: bytes, or rows that may be short."""
        own, whole = x.innermost_axis(), full_loads(x.expr)
        if own is None or len(whole) != 1 or x.expr.has_reduce or self.follows_kernel(x):
            return False
        lanes = self.target.lanes
        others = [y for y in loads(x.expr) if y not in whole and axis in y.axes]
        lie_along = all(own not in y.axes and is_flag(y.at.strides[axis]) for y in others)
        is_short = sym.lowest(x.shape[own]) < lanes and bool(others)
        has_rows = whole[0].shift is None and is_flag(whole[0].at.strides[own])
        is_widened = has_rows and whole[0].dtype.bits == 8 < x.dtype.bits
        moves_less = is_widened and sym.hint(x.shape[own]) >= _BYTES_TURNED_AT_ONCE
        return lanes <= sym.highest(x.shape[axis]) / 4 and lie_along and (is_short or moves_less)

    def in_memory(self, x: Tensor) -> Tensor:
        """A view with whatever strides are cheapest."""
        if x.is_view:
            return x
        return self._stored.get(x) or self.dense(x, x.memory_order())

    def cheapest_form(self, x: Tensor) -> Tensor:
        """The copy in memory, if there is one already and the value is costly to compute again."""
        return self._stored.get(x, x) if x.expr.has_reduce or has_function(x.expr) else x

    def for_passes(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        """A form that is cheap to reduce along these axes and then to use again.

        Only a reduction along one row can leave its terms behind for the next pass.
        """
        is_row = [a for a in axes if x.shape[a] != 1] in ([], [x.innermost_axis()])
        return x if is_row or not has_function(x.expr) else self.in_memory(x)

    def with_short_rows_turned(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        """A copy with these axes outermost, if rows along them are known to be short."""
        others = [axis for axis in x.memory_order() if axis not in axes]
        length = sym.product(x.shape[axis] for axis in axes)
        is_short = self.target.has_short_rows([*(x.shape[axis] for axis in others), length])
        if x.innermost_axis() in axes and isinstance(length, int) and is_short != 0:
            return self.dense(self.in_memory(x), [*axes, *others])
        return x

    def shareable(self, x: Tensor) -> Tensor:
        """A form that is cheap to use again and again.

        A mask that combines a row with a column keeps just those in memory, so that attention's
        memory stays linear in the length.
        """
        matrix = set([axis for axis, size in enumerate(x.shape) if size != 1][-2:])
        if x.expr.has_reduce or any(load.axes >= matrix for load in loads(x.expr)):
            return self.in_memory(x)

        def store_part(node: Expr) -> Expr | None:
            if node.axes >= matrix:
                return None
            return self.in_memory(x.part(node)).expr if node.children else node

        outline = rewrite(x.expr, lambda n: None if n.axes >= matrix else constant(n.dtype, 0))
        if cost(outline) > _CHEAP_TO_REPEAT:
            return self.in_memory(x)
        return Tensor(x.shape, rewrite(x.expr, store_part))

    def dense(self, x: Tensor, order: Sequence[int] | None = None) -> Tensor:
        """A view with no gaps, whose axes lie in this order; row-major by default."""
        for candidate in (x, self._stored.get(x, x)):
            if candidate.is_view and candidate.strides == dense_strides(x.shape, order):
                return candidate
        self._stored[x] = self.copy(x, order)
        return self._stored[x]

    def contiguous_along(self, x: Tensor, axis: int) -> Tensor:
        """A view whose stride along the axis is 1."""
        axis %= x.rank
        if x.has_unit_stride(axis):
            return x
        return self.dense(x, [*(a for a in x.memory_order() if a != axis), axis])

    def padded(
        self,
        x: Tensor,
        widths: Sequence[tuple[Size, Size]],
        value: Tensor | None = None,
        order: Sequence[int] | None = None,
    ) -> Tensor:
        """Dense, with so many of a value (zero by default) before and after each axis."""
        if all(pair == (0, 0) for pair in widths):
            return self.dense(x, order)
        value = value or Tensor((), constant(x.dtype, 0))
        shape = [size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)]
        result = inside = empty(x.dtype, shape, order)
        for axis, (size, (before, after)) in enumerate(zip(x.shape, widths, strict=True)):
            for start, count in ((0, before), (before + size, after)):
                if count != 0:
                    border = inside.sliced(axis, start, count)
                    self.store(border, value.broadcast_to(border.shape))
            inside = inside.sliced(axis, before, size)
        self.store(inside, x)
        return result

    def reshape(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        """The caller has checked that the counts agree."""
        if 0 in shape or 0 in x.shape:
            return Tensor(tuple(shape), constant(x.dtype, 0))
        return x.reshaped(shape) or self.dense(x).regrouped(shape)

    def reduce(self, op: str, x: Tensor, axes: Sequence[int]) -> Tensor:
        """Combine along the axes with add, mul, max or min, leaving them with size 1."""
        pending = [axis for axis in x.memory_order() if axis in axes and x.shape[axis] != 1]
        if x in self.reused:
            x = self.for_passes(x, axes)
        while pending:
            # Operands whose rows run across each other would be gathered lane by lane.
            is_large = sym.highest(x.count) >= WORTH_TURNING
            is_crossed = is_large and _is_turned(x, x.innermost_axis())
            if any(x.reduces_along(axis) for axis in pending) or is_crossed:
                x = self.in_memory(x)
            # Take as many of the innermost axes at once as one stride spans.
            run = pending
            while len(x.merged_shape(run)) > 1:
                run = run[1:]
            pending = pending[: -len(run)]
            shape = [1 if axis in run else size for axis, size in enumerate(x.shape)]
            shape[run[-1]] = sym.product(x.shape[axis] for axis in run)
            x = x.restrided(shape, lambda strides: strides)
            if x.innermost_axis() == run[-1] and _may_be_ragged(shape[run[-1]], self.target.lanes):
                self.expect_loss(x, TIE)
            is_long = sym.hint(shape[run[-1]]) >= 8 * _ROWS_AT_ONCE
            if is_long and x.innermost_axis() != run[-1] and not x.expr.has_reduce:
                x = self._reduce_in_blocks(op, x, run[-1])
            else:
                x = x.reduced(op, run[-1])
        return x

    def _reduce_in_blocks(self, op: str, x: Tensor, axis: int) -> Tensor:
        """Down long columns, so that each thread reads whole rows."""
        blocks = sym.floordiv(x.shape[axis], _ROWS_AT_ONCE)
        rest = x.sliced(axis, blocks * _ROWS_AT_ONCE, x.shape[axis] - blocks * _ROWS_AT_ONCE)
        split = x.restrided(
            (*replaced(x.shape, axis, blocks), _ROWS_AT_ONCE),
            lambda old: (*replaced(old, axis, old[axis] * _ROWS_AT_ONCE), old[axis]),
        )
        partial = self.dense(split.reduced(op, -1).permuted(range(x.rank)), x.memory_order())
        total = partial.reduced(op, axis)
        return total if rest.shape[axis] == 0 else total.map(op, rest.reduced(op, axis).expr)

    def require(self, condition: Size, message: str, *values: Size, argument: bool = False) -> None:
        """Fail the run unless the condition holds; as InvalidArgument if ``argument`` is set."""
        if condition == 0:
            # ORT knows best how to reject a node that can never run.
            raise UnsupportedError(message.format(*values))
        if condition != 1 and condition not in self._checked:
            self._checked.add(condition)
            self.emit(Check(condition, f"{self.op_type}: {message}", values, argument))

    def require_equal(self, a: Size, b: Size, what: str, *, argument: bool = False) -> Size:
        """Return the simpler of the two."""
        self.require(sym.equal(a, b), what + " differ: {} and {}", a, b, argument=argument)
        return min(a, b, key=lambda size: len(sym.atoms_in([size])))

    def require_all(
        self, holds: Tensor, message: str, *values: Size, argument: bool = False, unless: Size = 0
    ) -> None:
        """Fail the run unless every element is true."""
        known = [holds.expr] if isinstance(holds.expr, Const) else holds.elements() or [None]
        sizes = [size for element in known if element and (size := as_size(element)) is not None]
        if len(sizes) == len(known):
            condition = sym.either(functools.reduce(sym.minimum, sizes), sym.equal(holds.count, 0))
        else:
            flags = Tensor(holds.shape, cast(holds.expr, DType.INT32))
            (least,) = self.sizes(self.reduce("min", flags, range(holds.rank)))
            condition = sym.unequal(least, 0)
        self.require(sym.either(condition, unless), message, *values, argument=argument)

    def require_shape(self, shape: Sequence[Size]) -> Shape:
        """Check sizes that a model computed, before anything is indexed by them."""
        for size in shape:
            self.require(1 - sym.less(size, 0), "a size is negative: {}", size)
        self.require(sym.fits(shape), "the result is too large")
        return tuple(sym.maximum(size, 0) for size in shape)

    def broadcast_shape(self, *shapes: Sequence[Size]) -> Shape:
        result: list[Size] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, b in enumerate(shape, len(result) - len(shape)):
                a = result[axis]
                left, right = sym.broadcast_members(a), sym.broadcast_members(b)
                if not (left <= right or right <= left):
                    agree = sym.either(sym.equal(a, 1), sym.equal(b, 1), sym.equal(a, b))
                    self.require(agree, "cannot broadcast size {} with size {}", a, b)
                result[axis] = size = sym.broadcast(a, b)
                if size in self.settled:
                    self.require_equal(size, self.settled[size], "the sizes of the operands")
                    result[axis] = self.settled[size]
        return tuple(result)

    def broadcast_one_way(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        """For a scale or a bias, which may not make the result larger."""
        if x.rank > len(shape):
            raise UnsupportedError("a scale or a bias has too many axes")
        for size, whole in zip(x.shape[::-1], shape[::-1], strict=False):
            fits = sym.either(sym.equal(size, 1), sym.equal(size, whole))
            self.require(fits, "a scale or bias has size {}, not {}", size, whole, argument=True)
        return x.broadcast_to(shape)

    def elementwise(self, function: Callable[..., Expr], *operands: Tensor) -> Tensor:
        """Broadcast the operands together, and apply a function of their expressions."""
        shape = self.broadcast_shape(*(operand.shape for operand in operands))

        def stretched(x: Tensor) -> Expr:
            # A row leaves its terms for the next pass only if all passes surely have one length.
            may_grow = x.rank > 0 and x.shape[-1] not in (1, shape[-1])
            if may_grow and x.expr.has_reduce and has_function(x.expr):
                x = self.in_memory(x)
            return x.broadcast_to(shape).expr

        result = function(*map(stretched, operands))
        if has_function(result) and shape and 1 < sym.highest(shape[-1]) < self.target.lanes:
            # Beside a reduction, a costly function would have only one short row in its lanes.
            whole = (
                x.expr.has_reduce and x.shape == shape and not has_function(x.expr)
                for x in operands
            )
            apart = (self.in_memory(x) if w else x for x, w in zip(operands, whole, strict=True))
            result = function(*map(stretched, apart))
        return Tensor(shape, result)

    def sizes(self, x: Tensor) -> list[Size]:
        """The elements of a small integer tensor: known ones as they are, the rest read."""
        indices = x.indices()
        if indices is None:
            raise UnsupportedError("the length of a shape or index argument is not static")
        return [
            self._read_element(x, index) if size is None else size
            for index, size in zip(indices, x.known_sizes(), strict=True)
        ]

    def _read_element(self, x: Tensor, index: tuple[int, ...]) -> Size:
        element = self.in_memory(x).restrided((), lambda _: (), index)
        if element not in self._read:
            self._read[element] = symbol = sym.symbol(READ, len(self._read), signed=True)
            self.emit(Read(symbol, element))
        return self._read[element]

    def numbers(self, x: Tensor, what: str) -> list[float]:
        """The elements of a small tensor that must be known when compiling."""
        elements = x.elements()
        values = [element.value for element in elements or () if isinstance(element, Const)]
        if elements is None or len(values) < len(elements):
            raise UnsupportedError(f"{what} must be constant")
        return values

    def integers(self, x: Tensor, what: str) -> list[int]:
        return [int(value) for value in self.numbers(x, what)]
