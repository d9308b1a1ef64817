"""A tensor is a shape and an expression. Moving one costs nothing: only strides change."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from omep.compilers.embedded.ir.arithmetic import as_size, cast, compute, value_at, widened
from omep.compilers.embedded.ir.expr import (
    Buffer,
    Expr,
    Load,
    Reduce,
    Strided,
    bound_along,
    dot,
    loads,
    restride,
    strided_leaves,
    walk,
)
from omep.graph import symbolic as sym
from omep.graph.model import DType
from omep.graph.symbolic import Size

Shape = tuple[Size, ...]
#: Old axes, and the new ones that hold the same elements after a reshape.
_Group = tuple[list[int], list[int]]

#: The compiler follows the elements of tensors up to this large.
_FOLLOWED_ELEMENTS = 64


@dataclass(frozen=True)
class Tensor:
    shape: Shape
    expr: Expr

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Size:
        return sym.product(self.shape)

    @property
    def is_view(self) -> bool:
        """Whether the elements lie in memory, so that a tuned kernel can read them."""
        return isinstance(self.expr, Load) and self.expr.shift is None

    @property
    def load(self) -> Load:
        assert isinstance(self.expr, Load) and self.expr.shift is None, "not a view"
        return self.expr

    @property
    def buffer(self) -> Buffer:
        return self.load.buffer

    @property
    def strides(self) -> Shape:
        return self.load.at.strides

    @property
    def is_dense(self) -> bool:
        """Whether it is a row-major view with no gaps."""
        return self.is_view and self.strides == dense_strides(self.shape)

    @property
    def covers_buffer(self) -> bool:
        """Whether it is dense and the whole of its buffer."""
        return (
            self.is_dense
            and self.load.at.offset == 0
            and self.count == sym.product(self.buffer.sizes)
        )

    def has_unit_stride(self, axis: int) -> bool:
        return self.is_view and 1 in (self.strides[axis], self.shape[axis])

    def indices(self) -> list[tuple[int, ...]] | None:
        """Every index in row-major order, if the tensor is small and its shape is static."""
        static = [size for size in self.shape if isinstance(size, int)]
        if len(static) < self.rank or max((math.prod(static), *static)) > _FOLLOWED_ELEMENTS:
            return None
        return list(itertools.product(*map(range, static)))

    def elements(self) -> list[Expr | None] | None:
        """For a small static tensor, each element that the compiler knows."""
        indices = self.indices()
        return None if indices is None else [value_at(self.expr, index) for index in indices]

    def known_sizes(self) -> list[Size | None]:
        """``elements``, where they are integers."""
        return [None if value is None else as_size(value) for value in self.elements() or ()]

    def part(self, node: Expr) -> Tensor:
        """A node of the expression by itself, with size 1 on the axes that it does not follow."""
        return Tensor(
            tuple(n if axis in node.axes else 1 for axis, n in enumerate(self.shape)), node
        )

    def map(self, op: str, *operands: Expr | float) -> Tensor:
        return Tensor(self.shape, compute(op, self.expr, *operands))

    def restrided(
        self,
        shape: Iterable[Size],
        strides: Callable[[Shape], Iterable[Size]],
        start: Sequence[Size] | None = None,
    ) -> Tensor:
        """Any view: ``strides`` gives a leaf's new strides, and ``start`` is the new origin."""
        sizes = tuple(shape)

        def change(leaf: Strided) -> Strided:
            offset = leaf.offset if start is None else leaf.offset + dot(leaf.strides, start)
            return Strided(offset, _normalized(sizes, strides(leaf.strides)), leaf.inner)

        return Tensor(sizes, restride(self.expr, change))

    def permuted(self, axes: Sequence[int | None]) -> Tensor:
        """Axis ``i`` is old axis ``axes[i]``, or new and of size 1. One left out stays at 0."""
        shape = (1 if axis is None else self.shape[axis] for axis in axes)
        return self.restrided(shape, lambda old: (0 if a is None else old[a] for a in axes))

    def swapped(self, a: int, b: int) -> Tensor:
        axes = list(range(self.rank))
        axes[a], axes[b] = axes[b], axes[a]
        return self.permuted(axes)

    def sliced(self, axis: int, start: Size, size: Size, step: Size = 1) -> Tensor:
        axis %= self.rank
        return self.restrided(
            replaced(self.shape, axis, size),
            lambda old: replaced(old, axis, old[axis] * step),
            replaced((0,) * self.rank, axis, start),
        )

    def broadcast_to(self, shape: Sequence[Size]) -> Tensor:
        """Each size must be the new one or 1, which may show only at run time."""
        if tuple(shape) == self.shape:
            return self
        added = len(shape) - self.rank

        def strides(old: Shape) -> Iterable[Size]:
            return (0,) * added + tuple(map(stretched, old, self.shape, shape[added:]))

        return self.restrided(shape, strides)

    def reshaped(self, shape: Sequence[Size]) -> Tensor | None:
        """The same elements in another shape, or ``None`` if strides cannot express that."""
        if 0 in self.shape and 0 in shape:
            return self.restrided(shape, lambda _: [0] * len(shape))
        groups = _reshape_groups(self.shape, tuple(shape))
        leaves = strided_leaves(self.expr)
        if not all(self._adjoin(leaves, *p) for old, _ in groups for p in itertools.pairwise(old)):
            return None
        if self._may_overrun(leaves, groups, tuple(shape)):
            return None

        def strides(old_strides: Shape) -> Iterable[Size]:
            result: list[Size] = [0] * len(shape)
            for old, new in groups:
                stride = old_strides[old[-1]] if old else 0
                for axis in reversed(new):
                    result[axis], stride = stride, stride * shape[axis]
            return result

        return self.restrided(shape, strides)

    def _may_overrun(self, leaves: list[Strided], groups: list[_Group], shape: Shape) -> bool:
        """Once an earlier axis is empty, later ones may grow, past the end of what they index.

        An operand that does not change along the empty axis might be read all the same.
        """
        may_be_empty: set[int] = set()
        for old, new in groups:
            if sym.product(self.shape[a] for a in old) != sym.product(shape[a] for a in new):
                return any(leaf.axes & {*old} and may_be_empty - leaf.axes for leaf in leaves)
            may_be_empty.update(axis for axis in old if sym.lowest(self.shape[axis]) <= 0)
        return False

    def regrouped(self, shape: Sequence[Size]) -> Tensor:
        """A reshape that is known to need no copy."""
        result = self.reshaped(shape)
        assert result is not None, f"cannot view {self.shape} as {shape}"
        return result

    def merged_shape(self, axes: Iterable[int], *others: Tensor) -> list[Size]:
        """The fewest sizes that span these axes, here and in the others."""
        leaves = [leaf for tensor in (self, *others) for leaf in strided_leaves(tensor.expr)]
        sizes: list[Size] = []
        previous = None
        for axis in (axis for axis in axes if self.shape[axis] != 1):
            merges = previous is not None and self._adjoin(leaves, previous, axis)
            sizes.append(self.shape[axis] * (sizes.pop() if merges else 1))
            previous = axis
        return sizes

    def _adjoin(self, leaves: Iterable[Strided], outer: int, inner: int) -> bool:
        size = self.shape[inner]
        return all(leaf.strides[outer] == leaf.strides[inner] * size for leaf in leaves)

    def reduced(self, op: str, axis: int) -> Tensor:
        """Leaves the axis with size 1. No reduction inside may change along the axis."""
        axis %= self.rank
        assert not self.reduces_along(axis)
        total = Reduce(op, bound_along(widened(self.expr), axis), self.shape[axis])
        return Tensor(replaced(self.shape, axis, 1), cast(total, self.dtype))

    def reduces_along(self, axis: int) -> bool:
        """Whether the result of a reduction inside changes along the axis."""
        return any(isinstance(node, Reduce) and axis in node.axes for node in walk(self.expr))

    def memory_order(self) -> list[int]:
        """The axes from outermost to innermost, as the widest operand lies in memory."""
        axes = list(range(self.rank))
        plain = [load for load in loads(self.expr) if load.shift is None]
        spanned = max((len(load.axes) for load in plain), default=0)
        for load in loads(self.expr):
            # Of a wider operand that is read at indices, only the contiguous axis is known.
            if len(load.axes) > spanned and 1 in load.at.strides:
                return sorted(axes, key=lambda axis: load.at.strides[axis] == 1)
        if not plain:
            return axes
        widest = max(plain, key=_say_in_layout).at
        places = sorted(widest.axes)
        ordered = sorted(places, key=lambda axis: -stride_length(widest.strides[axis]))
        for place, axis in zip(places, ordered, strict=True):
            axes[place] = axis
        return axes

    def innermost_axis(self) -> int | None:
        return next((axis for axis in self.memory_order()[::-1] if self.shape[axis] != 1), None)


def is_flag(stride: Size) -> bool:
    """Whether a stride is 1, unless its axis turns out to be broadcast."""
    return sym.lowest(stride) >= 0 and sym.highest(stride) == 1


def stride_length(stride: Size) -> int:
    """A number to compare strides by: their value when every dynamic size is large.

    Typical sizes would not do, for one that is 0 or 1 makes an outer axis look like an inner one.
    Nor may terms cancel, as those of ``24 - start`` would.
    """
    terms = sym.terms_of(stride)
    return sum(abs(c * math.prod(int(min(a.high, 2**16)) for a in atoms)) for atoms, c in terms)


def _say_in_layout(load: Load) -> tuple[int, bool, int]:
    """Among equals, a fresh result wins: in its layout, the loop can be its kernel's epilogue."""
    buffer = load.buffer
    return len(load.at.axes), buffer.input is None and buffer.weight is None, buffer.serial


def replaced(sizes: Sequence[Size], axis: int, size: Size) -> Shape:
    result = list(sizes)
    result[axis] = size
    return tuple(result)


def _normalized(shape: Shape, strides: Iterable[Size]) -> Shape:
    return tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> Shape:
    strides: list[Size] = [0] * len(shape)
    stride: Size = 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], stride = stride, stride * shape[axis]
    return _normalized(tuple(shape), strides)


def view(buffer: Buffer, shape: Sequence[Size], order: Sequence[int] | None = None) -> Tensor:
    """The whole buffer, with its axes lying in memory in this order."""
    return Tensor(tuple(shape), Load(buffer, Strided(0, dense_strides(shape, order), 0), None))


def empty(dtype: DType, shape: Sequence[Size], order: Sequence[int] | None = None) -> Tensor:
    return view(Buffer(dtype, tuple(shape)), shape, order)


def position(shape: Sequence[Size], axis: int) -> Tensor:
    """Each element is its own index along the axis."""
    strides = _normalized(tuple(shape), replaced((0,) * len(shape), axis, 1))
    return Tensor(tuple(shape), Strided(0, strides, 0))


def stretched(stride: Size, size: Size, target: Size) -> Size:
    """The stride of an axis that is broadcast to the target: zero if its size turns out 1."""
    if size == target:
        return stride
    for member in sym.broadcast_members(size):
        if sym.exact_quotient(stride, flag := sym.unequal(member, 1)) is not None and flag != 1:
            return stride
    return stride * sym.unequal(size, 1)


def _reshape_groups(old: Shape, new: Shape) -> list[_Group]:
    pending = [[axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new)]
    groups: list[_Group] = []
    while pending[0] and pending[1]:
        group = [pending[0].pop(0)], [pending[1].pop(0)]
        while pending[0] or pending[1]:
            have, want = (
                sym.product(s[a] for a in g) for s, g in zip((old, new), group, strict=True)
            )
            if have == want:
                break
            grow_new = sym.exact_quotient(have, want) is not None
            side = int(bool(pending[1]) and (grow_new or not pending[0]))
            group[side].append(pending[side].pop(0))
        groups.append(group)
    # Sizes left over are 1 at run time, unless the tensor is empty.
    return [*groups, (pending[0], pending[1])]
