"""Scalar expressions over an iteration space.

An expression gives one value for each index of a space. Only its ``Strided`` leaves see the
index, so transposing, slicing or broadcasting an expression just rewrites their strides.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from omep.graph.interned import Interned
from omep.graph.model import DType
from omep.graph.symbolic import Size


@dataclass(eq=False)
class Buffer:
    """Memory that is written once. Its holder decides the layout."""

    dtype: DType
    #: Their product is the element count.
    sizes: tuple[Size, ...]
    #: Its position among the region's inputs, or among its constants, if it is one.
    input: int | None = None
    weight: int | None = None
    #: Elements whose values the compiler knows, by offset.
    known: dict[int, Expr] = field(default_factory=dict)
    #: Counts up as buffers are made.
    serial: int = field(default_factory=itertools.count().__next__)


class Expr(metaclass=Interned):
    def __init__(self, dtype: DType, children: tuple[Expr, ...] = ()) -> None:
        self.dtype = dtype
        self.children = children
        #: The axes of the space along which the value changes.
        self.axes: frozenset[int] = frozenset().union(*(child.axes for child in children))
        #: Whether it changes with the index of the ``Reduce`` around it.
        self.is_bound: bool = any(child.is_bound for child in children)
        self.has_reduce: bool = any(child.has_reduce for child in children)

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return self

    def sizes(self) -> tuple[Size, ...]:
        """The sizes that this node itself mentions."""
        return ()


class Const(Expr):
    def __init__(self, dtype: DType, value: float) -> None:
        super().__init__(dtype)
        self.value = value


class Scalar(Expr):
    """A symbolic size, used as a value."""

    def __init__(self, dtype: DType, size: Size) -> None:
        super().__init__(dtype)
        self.size = size

    def sizes(self) -> tuple[Size, ...]:
        return (self.size,)


class Tile(Expr):
    """In an epilogue, the value that the tuned kernel has just computed."""

    #: Stands for all axes: the value changes along each.
    AXIS = -1

    def __init__(self, dtype: DType) -> None:
        super().__init__(dtype)
        self.axes = frozenset({self.AXIS})


class Strided(Expr):
    """The int64 ``offset + strides · index + inner * (index of the Reduce around it)``."""

    def __init__(self, offset: Size, strides: tuple[Size, ...], inner: Size) -> None:
        super().__init__(DType.INT64)
        self.offset, self.strides, self.inner = offset, strides, inner
        self.axes = frozenset(axis for axis, stride in enumerate(strides) if stride != 0)
        self.is_bound = inner != 0

    def sizes(self) -> tuple[Size, ...]:
        return (self.offset, *self.strides, self.inner)


class Load(Expr):
    """``buffer[at + shift]``. Whoever makes one has checked that it stays in bounds."""

    def __init__(self, buffer: Buffer, at: Strided, shift: Expr | None) -> None:
        super().__init__(buffer.dtype, (at,) if shift is None else (at, shift))
        self.buffer, self.at, self.shift = buffer, at, shift

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        at, *shift = children
        assert isinstance(at, Strided)
        return Load(self.buffer, at, shift[0] if shift else None)


class Compute(Expr):
    """An operation of the renderer's table. Make one with ``arithmetic.compute``."""

    def __init__(self, op: str, dtype: DType, args: tuple[Expr, ...]) -> None:
        super().__init__(dtype, args)
        self.op = op

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return Compute(self.op, self.dtype, children)


class Reduce(Expr):
    """Combines ``extent`` values of the body with add, mul, max or min.

    For floats there are also max_number and min_number, which pass over NaN and are faster.
    """

    def __init__(self, op: str, body: Expr, extent: Size) -> None:
        super().__init__(body.dtype, (body,))
        self.op, self.body, self.extent = op, body, extent
        self.is_bound, self.has_reduce = False, True

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return Reduce(self.op, children[0], self.extent)

    def sizes(self) -> tuple[Size, ...]:
        return (self.extent,)


def walk(expr: Expr) -> Iterator[Expr]:
    """Each distinct node once, children first."""
    return _children_first(expr, lambda node: node.children)


def _children_first(expr: Expr, children: Callable[[Expr], Iterable[Expr]]) -> Iterator[Expr]:
    """With a stack of its own, so that no depth is too much for Python's."""
    seen, stack = {expr}, [(expr, iter(children(expr)))]
    while stack:
        for child in stack[-1][1]:
            if child not in seen:
                seen.add(child)
                stack.append((child, iter(children(child))))
                break
        else:
            yield stack.pop()[0]


def rewrite(expr: Expr, rule: Callable[[Expr], Expr | None]) -> Expr:
    """Replace the outermost nodes for which the rule gives something."""
    done: dict[Expr, Expr] = {}

    def children(node: Expr) -> Iterable[Expr]:
        if (replacement := rule(node)) is None:
            return node.children
        done[node] = replacement
        return ()

    for node in _children_first(expr, children):
        if node not in done:
            done[node] = node.with_children(tuple(done[child] for child in node.children))
    return done[expr]


def restride(expr: Expr, change: Callable[[Strided], Strided]) -> Expr:
    return rewrite(expr, lambda node: change(node) if isinstance(node, Strided) else None)


def bound_along(expr: Expr, axis: int) -> Expr:
    """As the body of a ``Reduce`` whose index takes the place of the axis."""

    def bind(node: Expr) -> Expr | None:
        if isinstance(node, Strided):
            strides = list(node.strides)
            inner, strides[axis] = strides[axis], 0
            return Strided(node.offset, tuple(strides), inner)
        return node if isinstance(node, Reduce) else None

    return rewrite(expr, bind)


def loads(expr: Expr) -> list[Load]:
    return [node for node in walk(expr) if isinstance(node, Load)]


def full_loads(expr: Expr) -> list[Load]:
    """Those that are broadcast along none of the expression's axes."""
    return [load for load in loads(expr) if load.axes == expr.axes]


def strided_leaves(expr: Expr) -> list[Strided]:
    return [node for node in walk(expr) if isinstance(node, Strided)]


def dot(a: Iterable[Size], b: Iterable[Size]) -> Size:
    total: Size = 0
    for x, y in zip(a, b, strict=True):
        total = total + x * y
    return total
