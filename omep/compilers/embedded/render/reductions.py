"""Prints the loops of a reduction, around statements that compute one term.

A long sum of floats is taken in short blocks, whose totals add up in float64. Its error then does
not grow with its length.
"""

from __future__ import annotations

from dataclasses import dataclass

from omep.compilers.embedded.ir.arithmetic import own_cost, reduction_identity
from omep.compilers.embedded.ir.expr import Reduce, walk
from omep.compilers.embedded.render.vocabulary import (
    element_type,
    indented,
    literal,
    vector_loop,
    vector_type,
)
from omep.graph import symbolic as sym

#: Columns whose totals stay in the L1 cache, while the rows stream past in memory's order.
STRIP_COLUMNS = 1024
#: Rows that are combined in a register before they join those totals.
_STRIP_ROWS = 8
#: Partial results of a reduction along the lanes, so that no step waits for the one before.
_WAYS = 4
#: Terms that a lane of a float32 adds up before its sum is carried into float64.
_BLOCK_STEPS = 32


def needs_strips(node: Reduce) -> bool:
    """Whether a reduction down columns may be too long to take one vector of them at a time."""
    return sym.highest(node.extent) > 2 * _STRIP_ROWS


@dataclass(frozen=True)
class Reduction:
    """Each method gives statements, and an expression for the result once they have run."""

    node: Reduce
    #: The stem of its variables' names.
    name: str
    extent: str
    #: Statements that define ``term`` for the index ``r``.
    body: list[str]
    term: str
    lanes: int

    @property
    def _kind(self) -> str:
        return vector_type(self.node.dtype)

    @property
    def _combine(self) -> str:
        return f"{self.node.op}_{element_type(self.node.dtype)}"

    @property
    def _identity(self) -> str:
        return literal(reduction_identity(self.node.op, self.node.dtype))

    @property
    def _is_float_sum(self) -> bool:
        return self.node.op == "add" and self.node.dtype.is_float

    @property
    def _is_cheap(self) -> bool:
        """Whether a term takes so little work that the loop around it shows."""
        return sum(own_cost(node) for node in walk(self.node) if node.is_bound) <= 6

    def along_lanes(self) -> tuple[list[str], str]:
        """Lanes hold successive terms. The result is in every lane."""
        kind, combine, identity = self._kind, self._combine, self._identity
        name, lanes = self.name, self.lanes
        ways = _WAYS if self._is_cheap and sym.highest(self.node.extent) >= _WAYS * lanes else 1
        step = [
            *self.body,
            f"{name} = {combine}({name}, first_lanes(n) ? {self.term} : {identity});",
        ]
        is_whole = sym.exact_quotient(self.node.extent, lanes) is not None
        block = ["int64_t rest = block;"]
        if ways > 1:
            statements = [*self.body, f"partial = {combine}(partial, {self.term});"]
            head = f"COMBINE_IN_WAYS({ways}, {combine}, {name}, {identity}, r, rest, stop, {{"
            block += [head, *indented(statements), "})"]
        block += vector_loop("r", "rest", "stop", is_whole, step)
        lines = [f"{kind} {name} = {identity};"]
        size = _BLOCK_STEPS * ways * lanes
        if self._is_float_sum and sym.highest(self.node.extent) > size:
            lines.append(f"vf64 {name}carry = 0;")
            block.append(
                f"if ({self.extent} > {size}) CARRY({name}carry, {name}, stop == {self.extent});"
            )
            lines += self._in_blocks(size, block)
        else:
            bounds = f"const int64_t block = 0, stop = {self.extent};"
            lines += ["{", *indented([bounds, *block]), "}"]
        return lines, f"ACROSS_LANES({combine}, {name})"

    def down_columns(self) -> tuple[list[str], str]:
        """Each lane has a result of its own."""
        loop = self._each_term(f"for (int64_t r = 0; r < {self.extent}; r++)")
        return [f"{self._kind} {self.name} = {self._identity};", *loop], self.name

    def _each_term(self, head: str, *lines: str) -> list[str]:
        step = [*lines, *self.body, f"{self.name} = {self._combine}({self.name}, {self.term});"]
        return [head + " {", *indented(step), "}"]

    def down_strip(self, per_column: list[str], is_whole: bool) -> tuple[list[str], str]:
        """As ``down_columns``, for all columns from ``strip`` to ``strip_end`` together.

        ``per_column`` are statements that the body needs, and that do not depend on ``r``.
        """
        place = "[(uint64_t)(column - strip) / LANES]"
        total, carry = f"{self.name}s{place}", f"{self.name}carries{place}"
        terms = self._each_term("ROLLED for (int64_t r = block; r < stop; r++)")
        if self._is_cheap:
            head = f"UNROLL for (int i = 0; i < {_STRIP_ROWS}; i++)"
            # Rows that lie far apart make a few long streams, which the CPU fetches ahead. An odd
            # distance keeps them in different sets of the cache.
            apart = f"(({self.extent} / {_STRIP_ROWS} - 1) | 1)"
            row = f"const int64_t r = block / {_STRIP_ROWS} + i * {apart};"
            is_spread = f"block < {apart} * {_STRIP_ROWS}"
            terms = [f"if ({is_spread})", *self._each_term(head, row), "else", *terms]
        step = [*per_column, f"{self._kind} {self.name} = {self._identity};", *terms]
        step.append(f"{total} = block ? {self._combine}({total}, {self.name}) : {self.name};")
        lines = [f"{self._kind} {self.name}s[{STRIP_COLUMNS} / LANES];"]
        block = vector_loop("column", "strip", "strip_end", is_whole, step)
        size = _BLOCK_STEPS * _STRIP_ROWS
        if self._is_float_sum and sym.highest(self.node.extent) > size:
            lines.append(f"vf64 {self.name}carries[{STRIP_COLUMNS} / LANES];")
            block += [
                f"if ({self.extent} > {size} && (stop % {size} == 0 || stop == {self.extent}))",
                "for (int64_t column = strip; column < strip_end; column += LANES) {",
                f"  if (stop == {size}) {carry} = 0;",
                f"  CARRY({carry}, {total}, stop == {self.extent});",
                "}",
            ]
        return [*lines, *self._in_blocks(_STRIP_ROWS, block)], total

    def _in_blocks(self, size: int, lines: list[str]) -> list[str]:
        return blocked_loop("block", "stop", "0", self.extent, size, lines)


def blocked_loop(
    start: str, stop: str, first: str, end: str, size: int, lines: list[str]
) -> list[str]:
    """Run the lines for each block of a range, with its bounds under these two names."""
    return [f"FOR_BLOCKS({start}, {stop}, {first}, {end}, {size}) {{", *indented(lines), "}"]
