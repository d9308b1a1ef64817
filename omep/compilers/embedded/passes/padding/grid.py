"""Finds the axes of sequences and tokens, by sizes and strides.

A tensor is *by token* if its first axis counts the sequences and its second their tokens.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from omep.compilers.embedded.equalities import cancelled, equalities, factors
from omep.compilers.embedded.ir.expr import Expr, Load, Reduce, Strided, loads, walk
from omep.compilers.embedded.ir.steps import Step
from omep.compilers.embedded.ir.tensor import Shape, Tensor
from omep.graph import symbolic as sym
from omep.graph.symbolic import Size

Arrangement = Callable[[Tensor], Tensor]


class Extent:
    """The size of an axis, and what the program's checks say of other sizes."""

    def __init__(self, size: Size, steps: Sequence[Step], inner: Extent | None = None) -> None:
        self.size = size
        self._equals = [size]
        for check in equalities(steps):
            if any(map(self.is_whole, check.values)):
                self._equals += (x for x in check.values if x not in self._equals)
        #: The sizes that equal it unless the inner axis is empty, as a Reshape's count shows.
        pairs = (cancelled(check.values, inner._equals) for check in equalities(steps) if inner)
        self._twins = [x for pair in pairs if any(map(self.is_whole, pair)) for x in pair]

    def admits(self, size: Size) -> bool:
        """Whether a size is this one, unless that turns out 1 and is broadcast."""
        return sym.broadcast_members(size) <= frozenset().union(
            *map(sym.broadcast_members, self._equals)
        )

    def is_part_of(self, size: Size) -> bool:
        """Whether a size is this one, unless this turns out 1 and is broadcast."""
        return any(_includes(size, x) for x in self._equals)

    def is_whole(self, size: Size) -> bool:
        """Whether a size is always this one."""
        return self.admits(size) and self.is_part_of(size)

    def spans(self, size: Size) -> bool:
        """Whether a size is this one wherever there are any elements."""
        return self.is_whole(size) or size in self._twins

    def covers(self, size: Size, other: Size) -> bool:
        """Whether a size is 1 only if an admitted other one is, or there are no elements."""
        return self.is_part_of(size) or size in self._twins or _includes(size, other)

    def steps_by(self, stride: Size, size: Size, unit: Size, stored: Size) -> bool:
        """Whether an axis visits each of so many stored entries, which lie a unit apart."""
        if stored == 1 or not self.covers(size, stored):
            return stored == 1 and stride == 0
        flags = sym.exact_quotient(stride, unit)
        if flags is None:
            return False
        (atoms, scale), *rest = sym.terms_of(flags)
        tested = [set(atom.args) - {1} if atom.op == "unequal" else () for atom in atoms]
        are_harmless = all(len(x) == 1 and self.covers(next(iter(x)), stored) for x in tested)
        return scale == 1 and not rest and are_harmless


def _includes(size: Size, other: Size) -> bool:
    return sym.broadcast_members(other) <= sym.broadcast_members(size)


@dataclass(frozen=True)
class TokenLayout:
    """A buffer that lies as (sequences, groups, tokens, width). Groups are heads, as a rule."""

    sequences: Size
    groups: int
    tokens: Size
    width: int

    @property
    def row(self) -> int:
        """The elements of one token."""
        return self.groups * self.width

    def within_row(self, at: Strided, shape: Shape, extent: Size = 1) -> Strided | None:
        """The address with its first two axes left out, in a row of groups with no gaps.

        ``None`` if it may leave its token's elements. The extent is that of a bound index.
        """
        places = [self._group_and_column(x) for x in (at.offset, *at.strides[2:], at.inner)]
        known = [place for place in places if place is not None]
        if len(known) < len(places):
            return None
        sizes = (2, *shape[2:], extent)
        for part, limit in enumerate((self.groups, self.width)):
            if not stays_below(limit, [place[part] for place in known], sizes):
                return None
        offset, *strides, inner = (group * self.width + column for group, column in known)
        return Strided(offset, tuple(strides), inner)

    def _group_and_column(self, distance: Size) -> tuple[int, int] | None:
        groups = sym.exact_quotient(distance, self.tokens * self.width)
        if isinstance(groups, int):
            return groups, 0
        return (0, distance) if isinstance(distance, int) else None


def reach(strides: Sequence[Size], sizes: Sequence[Size]) -> tuple[float, float]:
    """The lowest and the highest address. The first stride is the offset, with a size of 2."""
    low, high = sym.lowest(strides[0]), sym.highest(strides[0])
    for stride, size in zip(strides[1:], sizes[1:], strict=True):
        if stride != 0 and (steps := sym.highest(size) - 1) > 0:
            low += min(sym.lowest(stride), 0) and sym.lowest(stride) * steps
            high += max(sym.highest(stride), 0) and sym.highest(stride) * steps
    return low, high


def stays_below(limit: int, strides: Sequence[Size], sizes: Sequence[Size]) -> bool:
    low, high = reach(strides, sizes)
    return low >= 0 and high < limit


def loads_with_extents(expr: Expr) -> list[tuple[Load, Size]]:
    """Each load, with the extent of each reduction that runs along it, or else with 1."""
    found: list[tuple[Load, Size]] = [(x, 1) for x in loads(expr) if not x.is_bound]
    for node in walk(expr):
        if isinstance(node, Reduce):
            found += ((x, node.extent) for x in _bound_loads(node.body))
    return found


def _bound_loads(body: Expr) -> list[Load]:
    bound = {body}
    for node in reversed(list(walk(body))):
        if node in bound and node.is_bound:
            bound.update(node.children)
    return [x for x in loads(body) if x in bound and x.is_bound]


def split_rows(x: Tensor, sequences: Size, tokens: Size, axis: int = 0) -> Tensor:
    """By token, from a tensor with one axis for the tokens of all sequences."""
    x = x.permuted([axis, *(a for a in range(x.rank) if a != axis)])
    return x.restrided((sequences, tokens, *x.shape[1:]), lambda old: (old[0] * tokens, *old))


@dataclass(frozen=True)
class Grid:
    """The sequences and tokens of a batch."""

    sequences: Extent
    tokens: Extent

    @property
    def shape(self) -> Shape:
        return self.sequences.size, self.tokens.size

    def is_whole(self, sequences: Size, tokens: Size) -> bool:
        return self.sequences.is_whole(sequences) and self.tokens.is_whole(tokens)

    def arrangements(
        self, shape: Shape, fits: Callable[[Extent, Size], bool] = Extent.admits
    ) -> Iterator[Arrangement]:
        """Each way in which the sizes allow a tensor to be seen by token."""
        for i, j in itertools.permutations(range(len(shape)), 2):
            if fits(self.sequences, shape[i]) and fits(self.tokens, shape[j]):
                rest = (axis for axis in range(len(shape)) if axis not in (i, j))
                yield functools.partial(Tensor.permuted, axes=[i, j, *rest])
        for axis, size in enumerate(shape):
            for tokens in dict.fromkeys((self.tokens.size, *factors(size))):
                count = sym.exact_quotient(size, tokens)
                if count is not None and fits(self.sequences, count) and fits(self.tokens, tokens):
                    yield functools.partial(split_rows, sequences=count, tokens=tokens, axis=axis)

    def layout_of(self, target: Tensor) -> TokenLayout | None:
        """That of the buffer, if this view by token keeps each token to its own elements."""
        (sequences, tokens), width = target.shape[:2], target.strides[1]
        if not (isinstance(width, int) and width > 0):
            return None
        groups = sym.exact_quotient(sym.product(target.buffer.sizes), sequences * tokens * width)
        if not isinstance(groups, int):
            return None
        layout = TokenLayout(sequences, groups, tokens, width)
        return layout if self.is_own_row(target.load, target.shape, layout) else None

    def is_own_row(self, load: Load, shape: Shape, layout: TokenLayout, extent: Size = 1) -> bool:
        """Whether a load by token reads, for each token, only that token's elements."""
        down, across = load.at.strides[:2]
        return (
            load.shift is None
            and self.sequences.steps_by(
                down, shape[0], layout.row * layout.tokens, layout.sequences
            )
            and self.tokens.steps_by(across, shape[1], layout.width, layout.tokens)
            and layout.within_row(load.at, shape, extent) is not None
        )
