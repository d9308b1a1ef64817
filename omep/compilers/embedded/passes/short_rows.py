"""Keeps the vectors of a loop full when its rows are short.

A loop's last axis runs through the lanes. Where that axis is short, or may turn out short, these
rewrites find a longer one. A loop that is right only for some sizes has no rows for the others.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from omep.compilers.embedded.ir.arithmetic import cost, own_cost
from omep.compilers.embedded.ir.expr import (
    Compute,
    Expr,
    Reduce,
    Strided,
    loads,
    restride,
    rewrite,
    strided_leaves,
    walk,
)
from omep.compilers.embedded.ir.steps import Loop, Program, Step
from omep.compilers.embedded.ir.tensor import Tensor, empty, is_flag, replaced
from omep.compilers.embedded.passes.folding import fold_rows
from omep.compilers.embedded.passes.loops import SHORTEST_LANE_REDUCTION, merged
from omep.compilers.embedded.target import Target
from omep.graph import symbolic as sym
from omep.graph.symbolic import Size

#: An operation of this cost is worth a pass over memory that fills its vectors.
_COSTLY = 6
#: Rows of this many vectors hide the cost of starting one.
_LONG_ROW = 8


def fill_short_rows(program: Program, target: Target) -> None:
    replacements: dict[Step, list[Step]] = {}
    for step in program.steps:
        if isinstance(step, Loop):
            *folded, rest = fold_rows(step, target.lanes)
            replacements[step] = [*folded, *_filled(rest, target.lanes)]
    program.replace(replacements)


def _filled(loop: Loop, lanes: int) -> list[Loop]:
    if loop.value.rank == 1:
        return [loop]
    loops = (_for_reductions if loop.value.expr.has_reduce else _for_elements)(loop, lanes)
    if _may_have_single_columns(loop):
        is_single = sym.equal(loop.value.shape[-1], 1)
        loops = [_only_if(each, 1 - is_single) for each in loops]
        loops.append(_only_if(_down_the_column(loop), is_single))
    return [_merged_at_run_time(each, lanes) for each in loops]


def _only_if(loop: Loop, condition: Size) -> Loop:
    shape = replaced(loop.value.shape, 0, loop.value.shape[0] * condition)
    return Loop(Tensor(shape, loop.target.expr), Tensor(shape, loop.value.expr))


def _may_adjoin(leaves: list[Strided], axis: int, columns: Size) -> bool:
    """Whether the rows along the axis follow each other, provided that nothing is broadcast."""
    return all(
        (leaf.strides[axis] == 0) == (leaf.strides[-1] == 0)
        and sym.unequal(leaf.strides[axis], leaf.strides[-1] * columns) != 1
        for leaf in leaves
    )


def _merged_at_run_time(loop: Loop, lanes: int) -> Loop:
    """Any dynamic size may be 1 and broadcast. If none is, the same code takes longer rows."""
    loop = _with_single_columns_joined(loop)
    shape = list(loop.value.shape)
    leaves = [*strided_leaves(loop.value.expr), loop.target.load.at]
    for axis in reversed(range(len(shape) - 1)):
        if sym.lowest(shape[-1]) >= _LONG_ROW * lanes or not _may_adjoin(leaves, axis, shape[-1]):
            break
        gaps = (sym.unequal(leaf.strides[axis], leaf.strides[-1] * shape[-1]) for leaf in leaves)
        is_apart, size = sym.either(*gaps), shape[axis]
        shape[axis], shape[-1] = (
            sym.select(is_apart, size, 1),
            shape[-1] * sym.select(is_apart, 1, size),
        )
    return Loop(Tensor(tuple(shape), loop.target.expr), Tensor(tuple(shape), loop.value.expr))


def _with_single_columns_joined(loop: Loop) -> Loop:
    """If the last axis turns out to have size 1, any stride will do, and 1 lets rows merge."""
    value = loop.value
    is_single = sym.equal(value.shape[-1], 1)
    if value.rank < 2 or isinstance(is_single, int) or value.expr.has_reduce:
        return loop

    def join(leaf: Strided) -> Strided:
        *outer, last = leaf.strides
        if outer[-1] != 0 and is_flag(last):
            return Strided(leaf.offset, (*outer, sym.either(last, is_single)), leaf.inner)
        return leaf

    if any(load.shift is not None for load in loads(value.expr)):
        return loop
    return Loop(loop.target, Tensor(value.shape, restride(value.expr, join)))


def _may_have_single_columns(loop: Loop) -> bool:
    """Whether rows that cannot merge may turn out to hold one element each."""
    expr, columns = loop.value.expr, loop.value.shape[-1]
    if isinstance(columns, int) or not isinstance(expr, Compute) or sym.lowest(columns) > 1:
        return False
    if math.gcd(*(factor for _, factor in sym.terms_of(columns))) > 1:
        return False
    if expr.has_reduce:
        return all(node.extent == columns for node in walk(expr) if isinstance(node, Reduce))
    return not _may_adjoin(strided_leaves(expr), -2, columns)


def _down_the_column(loop: Loop) -> Loop:
    """For rows of one element. A reduction along such a row is its only term."""

    def only_term(node: Expr) -> Expr | None:
        if isinstance(node, Strided):
            return Strided(node.offset, node.strides, 0)
        return rewrite(node.body, only_term) if isinstance(node, Reduce) else None

    rows = range(loop.value.rank - 1)
    value = Tensor(loop.value.shape, rewrite(loop.value.expr, only_term))
    return merged(Loop(loop.target.permuted(rows), value.permuted(rows)))


def _for_elements(loop: Loop, lanes: int) -> list[Loop]:
    """Costly operations move into loops of their own, over operands that have no gaps."""
    *rows, columns = loop.value.shape
    every_axis = {len(rows) - 1, len(rows)}
    costly = {n for n in walk(loop.value.expr) if own_cost(n) >= _COSTLY and n.axes >= every_axis}
    leaves = [*strided_leaves(loop.value.expr), loop.target.load.at]
    if not costly or _may_adjoin(leaves, -2, columns):
        return [loop]
    if isinstance(columns, int):
        wasted = sum(map(own_cost, costly)) * (-columns % lanes) / max(columns, 1)
        return [*_without_gaps(loop, costly)] if wasted >= _COSTLY else [loop]
    is_short = sym.less(columns, lanes * 3 // 4)
    if is_short == 0:
        return [loop]
    return [_only_if(loop, 1 - is_short), *_without_gaps(loop, costly, is_short)]


def _without_gaps(loop: Loop, costly: set[Expr], condition: Size = 1) -> Iterator[Loop]:
    shape = loop.value.shape
    loops: list[Loop] = []
    stored: dict[Expr, Expr] = {}
    #: The results of costly work that is not stored yet.
    pending: set[Expr] = set()

    def in_memory(node: Expr) -> Expr:
        if node not in stored:
            place = empty(node.dtype, shape)
            place.buffer.sizes += (condition,)
            loops.append(Loop(place, Tensor(shape, node)))
            stored[node] = place.expr
        return stored[node]

    def has_gaps(node: Expr) -> bool:
        return not _may_adjoin(strided_leaves(node), -2, shape[-1])

    done: dict[Expr, Expr] = {}
    for old in walk(loop.value.expr):
        children = [done[child] for child in old.children]
        if old in costly:
            children = [in_memory(child) if has_gaps(child) else child for child in children]
        elif any(map(has_gaps, children)):
            children = [in_memory(child) if child in pending else child for child in children]
        done[old] = old.with_children(tuple(children))
        if old in costly or not pending.isdisjoint(children):
            pending.add(done[old])
    result = done[loop.value.expr]
    if result in pending and has_gaps(loop.target.expr):
        result = in_memory(result)
    for each in (*loops, Loop(loop.target, Tensor(shape, result))):
        yield _only_if(merged(each), condition)


def _for_reductions(loop: Loop, lanes: int) -> list[Loop]:
    """A loop with one result to a row uses one lane for all but the reduction itself."""
    if loop.value.shape[-1] != 1:
        return [loop]
    extents = {node.extent for node in walk(loop.value.expr) if isinstance(node, Reduce)}
    is_short = 1 - sym.either(*(sym.less(SHORTEST_LANE_REDUCTION - 1, n) for n in extents))
    if is_short == 0:
        return _reductions_apart(loop)
    across_rows = merged(Loop(loop.target, Tensor(loop.value.shape, _shortened(loop.value.expr))))
    along_rows = [_only_if(each, 1 - is_short) for each in _reductions_apart(loop)]
    return [_only_if(across_rows, is_short), *along_rows]


def _shortened(expr: Expr) -> Expr:
    """Tells the renderer that no reduction is long."""

    def shorten(node: Expr) -> Expr | None:
        if not isinstance(node, Reduce):
            return None
        extent = sym.minimum(node.extent, SHORTEST_LANE_REDUCTION - 1)
        return Reduce(node.op, _shortened(node.body), extent)

    return rewrite(expr, shorten)


def _reductions_apart(loop: Loop) -> list[Loop]:
    """The reductions, and then on full vectors whatever costly work follows them."""
    shape, loops = loop.value.shape, []

    def store(node: Expr) -> Expr | None:
        if not isinstance(node, Reduce):
            return None
        loops.append(Loop(empty(node.dtype, shape), Tensor(shape, node)))
        return loops[-1].target.expr

    rest = rewrite(loop.value.expr, store)
    if len(loops) > 1 or cost(rest) < _COSTLY:
        return [loop]
    return [*loops, merged(Loop(loop.target, Tensor(shape, rest)))]
