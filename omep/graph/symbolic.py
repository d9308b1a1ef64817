"""Integers that are known only at run time, as polynomials over opaque atoms.

A ``Size`` is a plain ``int`` wherever it can be, so ``size == 1`` asks whether it is *known*
to be 1. ``equal(size, 1)`` is the run-time question, and is itself a size: 0 or 1.
"""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from omep.graph.interned import Interned

Size: TypeAlias = "int | Sym"
Monomial: TypeAlias = "tuple[Atom, ...]"

#: Sizes nest as deeply as a model is long, so a longer one prints as a name.
_LONGEST_PRINTED = 64
_MOST_BROADCAST_MEMBERS = 16
#: The layers of a model ask the same few questions again and again.
_remembered = functools.lru_cache(maxsize=4096)


def _truncated_quotient(a: int, b: int) -> int:
    return (abs(a) // abs(b)) * (1 if (a < 0) == (b < 0) else -1) if b else 0


_EVALUATE: dict[str, Callable[..., int]] = {
    "floordiv": lambda a, b: a // b if b else 0,
    "truncdiv": _truncated_quotient,
    "min": min,
    "max": max,
    "less": lambda a, b: int(a < b),
    "unequal": lambda a, b: int(a != b),
    "select": lambda condition, a, b: a if condition else b,
    "broadcast": lambda *sizes: next((size for size in sizes if size != 1), 1),
    "fits": lambda *sizes: int(math.prod(max(size, 1) for size in sizes) < 2**60),
}


class Atom(metaclass=Interned):
    """A symbol, or an operation that polynomials cannot express."""

    def __init__(self, op: str, args: tuple[Size, ...], low: float, high: float, hint: int) -> None:
        self.op, self.args, self.low, self.high, self.hint = op, args, low, high, hint
        #: Sorts atoms the same way in every process.
        self.rank: int = hash((zlib.crc32(op.encode()), *map(_rank, args)))
        inner = (atom for arg in args for monomial, _ in terms_of(arg) for atom in monomial)
        #: How many atoms it takes to spell out, counted no further than is ever printed.
        self.length: int = min(1 + sum(atom.length for atom in inner), _LONGEST_PRINTED + 1)

    @property
    def is_too_long_to_print(self) -> bool:
        return self.length > _LONGEST_PRINTED

    @property
    def is_symbol(self) -> bool:
        return self.op not in _EVALUATE

    def __repr__(self) -> str:
        if self.is_too_long_to_print:
            return f"{self.op}_{self.rank % 16**6:06x}(...)"
        return f"{self.op}({', '.join(map(repr, self.args))})"


class Sym(metaclass=Interned):
    """A polynomial that is not a constant."""

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self.rank: int = hash(tuple((c, *(a.rank for a in m)) for m, c in terms))
        self.hint: int = sum(c * math.prod(a.hint for a in m) for m, c in terms)
        ranges = [_monomial_range(m, c) for m, c in terms]
        self.low: float = sum(low for low, _ in ranges)
        self.high: float = sum(high for _, high in ranges)

    def __add__(self, other: Size) -> Size:
        return _sum(self, other)

    def __mul__(self, other: Size) -> Size:
        return _product(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __bool__(self) -> bool:
        raise TypeError("a symbolic size has no truth value before the run")

    def __repr__(self) -> str:
        return " + ".join("*".join(map(repr, (c, *m))) for m, c in self.terms)


@_remembered
def _sum(one: Sym, other: Size) -> Size:
    total = dict(one.terms)
    for monomial, coefficient in terms_of(other):
        total[monomial] = total.get(monomial, 0) + coefficient
    return _polynomial(total)


@_remembered
def _product(one: Sym, other: Size) -> Size:
    total: dict[Monomial, int] = {}
    for left, a in one.terms:
        for right, b in terms_of(other):
            # A flag is its own square.
            fresh = [x for x in right if not (x.low == 0 and x.high == 1 and x in left)]
            monomial = tuple(sorted((*left, *fresh), key=lambda atom: atom.rank))
            total[monomial] = total.get(monomial, 0) + a * b
    return _polynomial(total)


def _rank(size: Size) -> int:
    return 2 * size + 4 if isinstance(size, int) else size.rank


def _monomial_range(monomial: Monomial, coefficient: int) -> tuple[float, float]:
    low: float = coefficient
    high: float = coefficient
    for atom in monomial:
        corners = [a * b if a and b else 0 for a in (low, high) for b in (atom.low, atom.high)]
        low, high = min(corners), max(corners)
    return low, high


def _order(term: tuple[Monomial, int]) -> tuple[int, list[int]]:
    return len(term[0]), [atom.rank for atom in term[0]]


def _polynomial(terms: Mapping[Monomial, int]) -> Size:
    kept = sorted((term for term in terms.items() if term[1]), key=_order)
    if not kept or not kept[-1][0]:
        return kept[0][1] if kept else 0
    return Sym(tuple(kept))


def _apply(op: str, args: tuple[Size, ...], low: float, high: float) -> Size:
    typical = _EVALUATE[op](*map(hint, args))
    if all(isinstance(arg, int) for arg in args):
        return typical
    return Sym((((Atom(op, args, low, high, typical),), 1),))


def symbol(kind: str, *index: int, signed: bool = False, typical: int = 61) -> Sym:
    """The run-time integer that ``kind`` and ``index`` name."""
    return Sym((((Atom(kind, index, -math.inf if signed else 0, math.inf, typical),), 1),))


def terms_of(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return (((), size),) if isinstance(size, int) else size.terms


def as_atom(size: Size) -> Atom | None:
    (monomial, coefficient), *rest = terms_of(size)
    return monomial[0] if not rest and coefficient == 1 and len(monomial) == 1 else None


def atoms_in(sizes: Iterable[Size]) -> set[Atom]:
    """Every atom at any depth."""
    found: set[Atom] = set()
    pending = [size for size in sizes if not isinstance(size, int)]
    while pending:
        for atom in {atom for monomial, _ in pending.pop().terms for atom in monomial} - found:
            found.add(atom)
            pending += (arg for arg in atom.args if not isinstance(arg, int))
    return found


def hint(size: Size) -> int:
    """The value at typical sizes: good for estimates, never for correctness."""
    return size if isinstance(size, int) else size.hint


def typical_count(shape: Iterable[Size]) -> int:
    """Of elements. A computed size may come out as 0 from typical ones, but seldom is."""
    return math.prod(size if isinstance(size, int) else max(size.hint, 1) for size in shape)


def lowest(size: Size) -> float:
    return size if isinstance(size, int) else size.low


def highest(size: Size) -> float:
    return size if isinstance(size, int) else size.high


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


@_remembered
def exact_quotient(a: Size, b: Size) -> Size | None:
    """``a / b`` if one polynomial divides the other."""
    if b == 0:
        return None
    divisor, scale = terms_of(b)[-1]
    quotient: Size = 0
    for _ in range(len(terms_of(a)) + 8):
        if a == 0:
            return quotient
        monomial, coefficient = terms_of(a)[-1]
        rest = list(monomial)
        for atom in divisor:
            if atom not in rest:
                return None
            rest.remove(atom)
        if coefficient % scale:
            return None
        term = _polynomial({tuple(rest): coefficient // scale})
        quotient, a = quotient + term, a - term * b
    return None


def floordiv(a: Size, b: Size) -> Size:
    """Rounds down. The result for a zero divisor is arbitrary: check that beforehand."""
    if (exact := exact_quotient(a, b)) is not None:
        return exact
    if isinstance(b, int) and b > 0 and not isinstance(a, int):
        whole = _polynomial({m: c // b for m, c in a.terms if c % b == 0})
        rest = a - whole * b
        low, high = (x if math.isinf(x) else x // b for x in (lowest(rest), highest(rest)))
        return whole + _apply("floordiv", (rest, b), low, high)
    return _apply("floordiv", (a, b), 0 if min(lowest(a), lowest(b)) >= 0 else -math.inf, math.inf)


def truncdiv(a: Size, b: Size) -> Size:
    """Rounds towards zero, as C does."""
    if min(lowest(a), lowest(b)) >= 0:
        return floordiv(a, b)
    return _apply("truncdiv", (a, b), -math.inf, math.inf)


def ceildiv(a: Size, b: Size) -> Size:
    """For a positive divisor."""
    return floordiv(a + b - 1, b)


def _at_most(a: Size, b: Size) -> bool:
    if lowest(b - a) >= 0:
        return True
    left, right = as_atom(a), as_atom(b)
    return bool(
        (left and left.op == "min" and b in left.args)
        or (right and right.op == "max" and a in right.args)
    )


def _extreme(op: str, a: Size, b: Size, pick: Callable[[float, float], float]) -> Size:
    args = tuple(sorted((a, b), key=_rank))
    return _apply(op, args, pick(lowest(a), lowest(b)), pick(highest(a), highest(b)))


@_remembered
def minimum(a: Size, b: Size) -> Size:
    return a if _at_most(a, b) else b if _at_most(b, a) else _extreme("min", a, b, min)


@_remembered
def maximum(a: Size, b: Size) -> Size:
    return b if _at_most(a, b) else a if _at_most(b, a) else _extreme("max", a, b, max)


@_remembered
def less(a: Size, b: Size) -> Size:
    if _at_most(b, a):
        return 0
    return 1 if lowest(b - a) > 0 else _apply("less", (a, b), 0, 1)


@_remembered
def unequal(a: Size, b: Size) -> Size:
    gap = a - b
    if isinstance(gap, int):
        return int(gap != 0)
    step = math.gcd(*(coefficient for monomial, coefficient in gap.terms if monomial))
    if gap.low > 0 or gap.high < 0 or dict(gap.terms).get((), 0) % step:
        return 1
    return _apply("unequal", tuple(sorted((a, b), key=_rank)), 0, 1)


def equal(a: Size, b: Size) -> Size:
    return 1 - unequal(a, b)


def select(condition: Size, a: Size, b: Size) -> Size:
    if isinstance(condition, int) or a == b:
        return b if condition == 0 else a
    low, high = min(lowest(a), lowest(b)), max(highest(a), highest(b))
    return _apply("select", (condition, a, b), low, high)


def either(*conditions: Size) -> Size:
    return functools.reduce(maximum, conditions)


def fits(sizes: Iterable[Size]) -> Size:
    """Whether a tensor of these sizes can be indexed without overflow."""
    return _apply("fits", tuple(sizes), 0, 1)


def broadcast_members(size: Size) -> frozenset[Size]:
    """The sizes that were broadcast against each other to give this one."""
    atom = as_atom(size)
    return frozenset(atom.args if atom and atom.op == "broadcast" else (size,))


@_remembered
def broadcast(a: Size, b: Size) -> Size:
    """The size after broadcasting, given that the two are compatible."""
    for one, other in ((a, b), (b, a)):
        if other == 1 or (isinstance(one, int) and one != 1):
            return one
    for one in (a, b):
        if unequal(one, 1) == 1:
            return one
    members = tuple(sorted(broadcast_members(a) | broadcast_members(b), key=_rank))
    if len(members) > _MOST_BROADCAST_MEMBERS:
        # Nested, the sizes of a thousand operands take linear time to build and to evaluate.
        members = (a, b)
    return members[0] if len(members) == 1 else _apply("broadcast", members, 0, math.inf)
