"""Lays short rows side by side, so that they fill vectors as one long row.

A group has as many rows as a vector has lanes. An operand that is the same for each row, such as a
bias, is first repeated as often.
"""

from __future__ import annotations

from omep.compilers.embedded.ir.arithmetic import compute
from omep.compilers.embedded.ir.expr import (
    Compute,
    Expr,
    Load,
    Reduce,
    Strided,
    loads,
    restride,
    rewrite,
    strided_leaves,
    walk,
)
from omep.compilers.embedded.ir.steps import Loop
from omep.compilers.embedded.ir.tensor import Tensor, empty, replaced
from omep.graph import symbolic as sym
from omep.graph.symbolic import Size

#: It takes so many groups to repay the repeating.
_LEAST_GROUPS = 4


def fold_rows(loop: Loop, lanes: int) -> list[Loop]:
    """Loops over whole groups of rows, and last the loop itself over those that are left."""
    value = loop.value
    reductions = [node for node in walk(value.expr) if isinstance(node, Reduce)]
    if not reductions:
        return _fold_elements(loop, lanes)
    if len(reductions) == 1 and value.rank - 1 in reductions[0].axes:
        return _fold_reduction(loop, reductions[0], lanes)
    return [loop]


def _fold_elements(loop: Loop, lanes: int) -> list[Loop]:
    value, target = loop.value, loop.target
    if value.rank < 2 or not isinstance(value.expr, Compute):
        return [loop]
    groups = _groups(value, lanes, target)
    # Without an operand to repeat, the rows merge as they are.
    if groups == 0 or not any(map(_is_per_column, loads(value.expr))):
        return [loop]
    repeats, wide = _side_by_side(value, groups, lanes)
    done, rows = groups * lanes, value.shape[-2]
    rest = Loop(*(x.sliced(-2, done, rows - done) for x in (target, value)))
    folded = Loop(_side_by_side(target, groups, lanes)[1], wide)
    return [*repeats, folded, rest]


def _fold_reduction(loop: Loop, node: Reduce, lanes: int) -> list[Loop]:
    """Each place in a group has totals of its own, which then join the rows that are left."""
    part = loop.value.part(node)
    *outer, columns = part.shape

    def as_row(leaf: Strided) -> Strided:
        return Strided(leaf.offset, (*leaf.strides[:-1], leaf.inner, leaf.strides[-1]), 0)

    terms = Tensor((*outer, node.extent, columns), restride(node.body, as_row))
    groups = _groups(terms, lanes)
    if groups == 0:
        return [loop]
    repeats, wide = _side_by_side(terms, groups, lanes)
    width = wide.shape[-1] * sym.less(0, groups)
    totals = empty(node.dtype, (*outer, 1, width))
    folded = Loop(totals, Tensor(totals.shape, wide.reduced(node.op, -2).expr))
    places = totals.restrided(
        (*outer, lanes * sym.less(0, groups), columns), lambda old: (*old[:-2], columns, 1)
    )
    rest = terms.sliced(-2, groups * lanes, node.extent - groups * lanes)
    axes = [*range(len(outer)), len(outer) + 1]
    whole = compute(node.op, *(x.reduced(node.op, -2).permuted(axes).expr for x in (places, rest)))
    expr = rewrite(loop.value.expr, lambda old: whole if old is node else None)
    return [*repeats, folded, Loop(loop.target, Tensor(loop.value.shape, expr))]


def _is_per_column(load: Load) -> bool:
    *_, row, column = load.at.strides
    return row == 0 and column != 0


def _groups(value: Tensor, lanes: int, *others: Tensor) -> Size:
    """How many whole groups of rows there are, or 0 if the rows are long or lie apart."""
    *_, rows, columns = value.shape
    found = loads(value.expr)
    places = {load.at for load in found}
    if (
        columns == 1
        or any(load.shift for load in found)
        or set(strided_leaves(value.expr)) - places
    ):
        return 0
    gaps = [
        sym.unequal(load.at.strides[-2], load.at.strides[-1] * columns)
        for load in (*found, *(x.load for x in others))
        if not _is_per_column(load)
    ]
    pays = sym.less(columns, 2 * lanes) * sym.less(lanes * _LEAST_GROUPS - 1, rows)
    return sym.select(pays * (1 - sym.either(0, *gaps)), sym.floordiv(rows, lanes), 0)


def _side_by_side(value: Tensor, groups: Size, lanes: int) -> tuple[list[Loop], Tensor]:
    """The loops that repeat operands, and the value with a row for each group."""
    *outer, _, columns = value.shape
    shape, repeats = (*outer, groups, lanes * columns), []

    def widen(node: Expr) -> Expr | None:
        if not isinstance(node, Load):
            return None
        operand = value.part(node)
        if not _is_per_column(node):
            return operand.restrided(shape, lambda old: replaced(old, -2, old[-2] * lanes)).expr
        copy = empty(node.dtype, replaced(operand.shape, -2, lanes * sym.less(0, groups)))
        repeats.append(Loop(copy, Tensor(copy.shape, node)))
        return copy.restrided(shape, lambda old: (*old[:-2], 0, 1)).expr

    expr = rewrite(value.expr, widen)
    return repeats, Tensor(shape, expr)
