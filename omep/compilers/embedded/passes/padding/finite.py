"""Which operations keep a padded token finite.

A weight of 0 hides a token only if its values are finite, and nobody computes them to see.
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum

from omep.compilers.embedded.ir.expr import Buffer, Compute, Const, Expr, Load, Reduce, walk

#: What enters the packed steps is tested to be smaller than this.
MODERATE = 1e6

_TOTAL = frozenset(
    {
        *("add", "sub", "mul", "fma", "neg", "abs", "min", "max", "where", "cast"),
        *("floor", "ceil", "round", "round_small", "exp_nonpositive"),
        *("erf", "tanh", "gelu", "sigmoid", "gated", "sin", "cos", "atan", "asinh"),
    }
)


class Range(IntEnum):
    """What is known of a value. Each of the finite ones says more than the one before."""

    UNKNOWN = 0
    #: Not negative, but perhaps infinite; and the same above 0.
    EXPONENTIAL = 1
    ABOVE_EXPONENTIAL = 2
    FINITE = 3
    NOT_NEGATIVE = 4
    POSITIVE = 5


def range_of(expr: Expr, buffers: Mapping[Buffer, Range]) -> Range:
    """Of an expression by token. Buffers that are not listed have been tested."""
    ranges: dict[Expr, Range] = {}
    for node in walk(expr):
        if not node.dtype.is_float:
            ranges[node] = Range.FINITE
        elif isinstance(node, Const):
            ranges[node] = _of_number(node.value)
        elif isinstance(node, Load):
            ranges[node] = buffers.get(node.buffer, Range.FINITE)
        elif isinstance(node, Reduce):
            body = ranges[node.body]
            is_kept = node.op != "mul" and body >= Range.FINITE
            ranges[node] = min(body, Range.NOT_NEGATIVE) if is_kept else Range.UNKNOWN
        else:
            assert isinstance(node, Compute)
            ranges[node] = _of_operation(node, [ranges[child] for child in node.children])
    return ranges[expr]


def _of_number(value: float) -> Range:
    if not abs(value) < MODERATE:
        return Range.UNKNOWN
    return Range.POSITIVE if value > 0 else Range.NOT_NEGATIVE if value == 0 else Range.FINITE


def _of_operation(node: Compute, ranges: list[Range]) -> Range:
    op, first, last, least = node.op, ranges[0], ranges[-1], min(ranges)
    operand = node.children[-1]
    number = operand.value if isinstance(operand, Const) else None
    if number is not None and abs(number) >= MODERATE and op == ("min" if number > 0 else "max"):
        return first  # The open side of a clip.
    if op == "add" and Range.EXPONENTIAL in ranges and Range.POSITIVE in ranges:
        return Range.ABOVE_EXPONENTIAL
    if op == "div" and first >= Range.FINITE:
        if number is not None and abs(number) * MODERATE < 1:
            return Range.UNKNOWN
        if last in (Range.POSITIVE, Range.ABOVE_EXPONENTIAL):
            return min(first, Range.NOT_NEGATIVE)
        # A divisor that padded tokens share with real ones would show in those.
        return Range.FINITE if last >= Range.FINITE and 1 not in operand.axes else Range.UNKNOWN
    if least < Range.FINITE:
        return Range.UNKNOWN
    if op == "exp":
        return Range.EXPONENTIAL
    if op == "sqrt":
        return first if first >= Range.NOT_NEGATIVE else Range.UNKNOWN
    if op == "log":
        return Range.FINITE if first == Range.POSITIVE else Range.UNKNOWN
    if op == "pow":
        return Range.NOT_NEGATIVE if number == 2 else Range.FINITE if number == 3 else Range.UNKNOWN
    if op == "max" or (op == "add" and least >= Range.NOT_NEGATIVE):
        return max(ranges)
    if op == "abs" or (op == "mul" and node.children[0] is operand):
        return Range.NOT_NEGATIVE
    if op in ("mul", "min"):
        return min(least, Range.NOT_NEGATIVE)
    return Range.FINITE if op in _TOTAL else Range.UNKNOWN
