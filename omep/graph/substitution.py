"""Rewriting symbolic sizes in the light of known equalities."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterator, Mapping

from omep.graph import symbolic as sym
from omep.graph.symbolic import Atom, Size

_CONSTRUCTORS: dict[str, Callable[..., Size]] = {
    "floordiv": sym.floordiv,
    "truncdiv": sym.truncdiv,
    "min": sym.minimum,
    "max": sym.maximum,
    "less": sym.less,
    "unequal": sym.unequal,
    "select": sym.select,
    "broadcast": lambda *sizes: functools.reduce(sym.broadcast, sizes),
    "fits": lambda *sizes: sym.fits(sizes),
}


def _outermost(size: Size) -> list[Atom]:
    return [atom for monomial, _ in sym.terms_of(size) for atom in monomial]


def innermost_first(size: Size, done: Container[object]) -> Iterator[Atom]:
    """The size's atoms that are not done, each after those of its arguments.

    The caller marks each as done before it takes the next. There is no recursion, for sizes nest
    as deeply as a model is long.
    """
    pending = _outermost(size)
    while pending:
        atom = pending.pop()
        if atom in done:
            continue
        if inner := [one for arg in atom.args for one in _outermost(arg) if one not in done]:
            pending += [atom, *inner]
        else:
            yield atom


class Substitution:
    """Puts sizes in the places of some atoms, at any depth, and simplifies the result."""

    def __init__(self, replacements: Mapping[Atom, Size] | None = None) -> None:
        self._replacements = dict(replacements or {})
        self._results = dict(self._replacements)

    def __call__(self, size: Size) -> Size:
        if isinstance(size, int) or not self._replacements:
            return size
        for atom in innermost_first(size, self._results):
            self._results[atom] = self._rebuilt(atom)
        return self._evaluated(size)

    def and_then(self, atom: Atom, value: Size) -> Substitution:
        """A substitution that also replaces this atom, even in what the others become."""
        last = Substitution({atom: value})
        return Substitution({k: last(v) for k, v in self._replacements.items()} | {atom: value})

    def _rebuilt(self, atom: Atom) -> Size:
        arguments = tuple(map(self._evaluated, atom.args))
        if arguments == atom.args:
            return sym.Sym((((atom,), 1),))
        result = _CONSTRUCTORS[atom.op](*arguments)
        same = sym.as_atom(result)
        return self._replacements.get(same, result) if same else result

    def _evaluated(self, size: Size) -> Size:
        total: Size = 0
        for monomial, coefficient in sym.terms_of(size):
            total += coefficient * sym.product(self._results[atom] for atom in monomial)
        return total
