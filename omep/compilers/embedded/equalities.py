"""Finds the sizes of a region's inputs that its operators require to be equal.

Every check of a region runs on every call, so these can be checked on entry instead. Lowered
again with one symbol for each class, shapes that only looked different become the same, and fuse.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from omep.compilers.embedded.ir.steps import Check, Step
from omep.graph import symbolic as sym
from omep.graph.substitution import Substitution
from omep.graph.symbolic import Size


def cancelled(pair: Iterable[Size], nonzero: Sequence[Size] = ()) -> tuple[Size, Size]:
    """Equal element counts, without the factors that they share."""
    a, b = pair
    scale = math.gcd(*(coefficient for size in (a, b) for _, coefficient in sym.terms_of(size)))
    for factor in (scale, *nonzero):
        left, right = sym.exact_quotient(a, factor), sym.exact_quotient(b, factor)
        if left is not None and right is not None:
            a, b = left, right
    return a, b


def equalities(steps: Sequence[Step]) -> list[Check]:
    """The checks that their two values are equal."""
    pairs = (step for step in steps if isinstance(step, Check) and len(step.values) == 2)
    return [step for step in pairs if step.condition == sym.equal(*step.values)]


def equal_input_sizes(
    steps: Sequence[Step], sizes: Sequence[Size], divisors: Sequence[Size]
) -> dict[Size, Check]:
    """For a dynamic size, a check whose values are it and a constant or an earlier size.

    Factors of the divisors are taken not to be 0. An empty input must then have sizes that
    would agree if it were not empty.
    """
    order = {size: position for position, size in enumerate(sizes)}
    found: dict[Size, Check] = {}

    def first_of_class(size: Size) -> Size:
        while size in found:
            size = found[size].values[1]
        return size

    nonzero = [
        size for size in sizes if any(sym.exact_quotient(d, size) is not None for d in divisors)
    ]
    for step in equalities(steps):
        pair = cancelled(step.values, nonzero)
        if all(isinstance(size, int) or size in order for size in pair):
            first, later = sorted(map(first_of_class, pair), key=lambda s: order.get(s, -1))
            if later in order and later != first:
                found[later] = replace(step, values=(later, first))
    return {
        size: replace(check, condition=sym.equal(size, first), values=(size, first))
        for size, check in found.items()
        for first in [first_of_class(size)]
    }


def settled_broadcasts(steps: Sequence[Step], divisors: Sequence[Size]) -> dict[Size, Size]:
    """For the result of a broadcast, the operand's size that it must turn out to be.

    A model that reshapes the result by that operand's sizes requires it, for instance to find the
    number of heads. Factors of the divisors are taken not to be 0, as above.
    """
    pairs = [cancelled(step.values) for step in equalities(steps)]
    pairs += [(b, a) for a, b in pairs]
    numbers = {atom: b for a, b in pairs if isinstance(b, int) and (atom := sym.as_atom(a))}
    numbers = {atom: n for atom, n in numbers.items() if not atom.is_symbol}
    nonzero = list(dict.fromkeys(x for divisor in divisors for x in factors(divisor)))
    found: dict[Size, Size] = {}
    # One size that is settled may leave another alone in its product.
    for _ in range(2):
        settled = {atom: size for result, size in found.items() if (atom := sym.as_atom(result))}
        known = Substitution({**numbers, **settled})
        for pair in dict.fromkeys(pairs):
            sides = cancelled(map(known, pair), nonzero)
            results, operands = map(factors, sides)
            are_plain = sides == (sym.product(results), sym.product(operands))
            if are_plain and len(results) == len(operands) < 4 and set(operands) <= set(nonzero):
                found |= _matched(results, operands)
    return found


def _matched(results: list[Size], operands: list[Size]) -> dict[Size, Size]:
    """Which factors of two equal products are equal, where those of the first are broadcasts."""
    if len(results) == 1 and len(sym.broadcast_members(results[0])) > 1:
        # What the broadcast is made of is known by the time that it is checked.
        is_known = sym.as_atom(operands[0]) in sym.atoms_in(results)
        return {results[0]: operands[0]} if is_known else {}
    # No result is less than its operand, so the products agree only if each pair does.
    for order in itertools.permutations(operands):
        matches = list(zip(results, order, strict=True))
        if all(operand in sym.broadcast_members(result) for result, operand in matches):
            return {result: operand for result, operand in matches if result != operand}
    return {}


def factors(size: Size) -> list[Size]:
    """Those of a product of atoms, without its constant. A sum is its own."""
    (atoms, _), *rest = sym.terms_of(size)
    return [size] if rest else [sym.Sym((((atom,), 1),)) for atom in atoms]
