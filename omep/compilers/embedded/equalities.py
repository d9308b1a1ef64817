"""Finds the sizes of a region's inputs that its operators require to be equal.

Every check of a region runs on every call, so these can be checked on entry instead. Lowered
again with one symbol for each class, shapes that only looked different become the same, and fuse.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from omep.compilers.embedded.ir.steps import Check, Step
from omep.graph import symbolic as sym
from omep.graph.symbolic import Size


def equal_input_sizes(steps: Sequence[Step], sizes: Sequence[Size]) -> dict[Size, Check]:
    """For a dynamic size, a check whose values are it and a constant or an earlier size."""
    order = {size: position for position, size in enumerate(sizes)}
    found: dict[Size, Check] = {}

    def first_of_class(size: Size) -> Size:
        while size in found:
            size = found[size].values[1]
        return size

    for step in steps:
        if not isinstance(step, Check) or len(step.values) != 2:
            continue
        is_of_inputs = all(isinstance(size, int) or size in order for size in step.values)
        if is_of_inputs and step.condition == sym.equal(*step.values):
            first, later = sorted(map(first_of_class, step.values), key=lambda s: order.get(s, -1))
            if later in order and later != first:
                found[later] = replace(step, values=(later, first))
    return {
        size: replace(check, condition=sym.equal(size, first), values=(size, first))
        for size, check in found.items()
        for first in [first_of_class(size)]
    }
