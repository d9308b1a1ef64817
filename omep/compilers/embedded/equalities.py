"""Finds the sizes of a region's inputs that its operators require to be equal.

Every check of a region runs on every call, so these can be checked on entry instead. Lowered
again with one symbol for each class, shapes that only looked different become the same, and fuse.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from omep.compilers.embedded.ir.steps import Check, Step
from omep.graph import symbolic as sym
from omep.graph.symbolic import Size


def _cancelled(a: Size, b: Size, nonzero: Sequence[Size]) -> tuple[Size, Size]:
    """Equal element counts, without the factors that they share."""
    scale = math.gcd(*(coefficient for size in (a, b) for _, coefficient in sym.terms_of(size)))
    for factor in (scale, *nonzero):
        left, right = sym.exact_quotient(a, factor), sym.exact_quotient(b, factor)
        if left is not None and right is not None:
            a, b = left, right
    return a, b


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

    checks = [step for step in steps if isinstance(step, Check)]
    nonzero = [
        size for size in sizes if any(sym.exact_quotient(d, size) is not None for d in divisors)
    ]
    for step in checks:
        if len(step.values) != 2 or step.condition != sym.equal(*step.values):
            continue
        pair = _cancelled(*step.values, nonzero)
        if all(isinstance(size, int) or size in order for size in pair):
            first, later = sorted(map(first_of_class, pair), key=lambda s: order.get(s, -1))
            if later in order and later != first:
                found[later] = replace(step, values=(later, first))
    return {
        size: replace(check, condition=sym.equal(size, first), values=(size, first))
        for size, check in found.items()
        for first in [first_of_class(size)]
    }
