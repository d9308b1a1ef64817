"""Gives each loop the form in which it is printed: few axes, the contiguous one last."""

from __future__ import annotations

import operator
from collections.abc import Iterator

from omep.compilers.embedded.builder import SHORT_STRIDE, WORTH_TURNING
from omep.compilers.embedded.ir.arithmetic import cost, has_function, own_cost
from omep.compilers.embedded.ir.expr import (
    Compute,
    Expr,
    Load,
    Reduce,
    bound_along,
    loads,
    rewrite,
    walk,
)
from omep.compilers.embedded.ir.steps import Loop, Program, Step
from omep.compilers.embedded.ir.tensor import Tensor, empty, is_flag, replaced, stride_length
from omep.compilers.embedded.kernels.misc.calls import Transpose
from omep.compilers.embedded.target import Target
from omep.graph import symbolic as sym
from omep.graph.model import HALVES, DType

#: Arithmetic that costs this much is stored rather than repeated for each row.
_WORTH_STORING = 6
#: A shorter reduction of contiguous elements leaves the lanes to neighbouring results.
SHORTEST_LANE_REDUCTION = 8
#: Elements in a matrix for which the call of the transposing kernel pays.
_SMALLEST_TRANSPOSE = 64
#: So many lines stay in the cache from row to row, however they lie.
_FEW_STREAMS = 8
_LONG_ROW = 256
#: Arithmetic that costs this much takes longer than one more pass over memory.
_COSTLY = 8


def shape_loops(program: Program, target: Target) -> None:
    program.replace({step: [*_shaped(step)] for step in program.steps if isinstance(step, Loop)})


def merged(loop: Loop) -> Loop:
    """The loop with as few axes as can be, in the order in which its target lies in memory."""
    order = loop.target.memory_order()
    target, value = loop.target.permuted(order), loop.value.permuted(order)
    shape = value.merged_shape(range(value.rank), target) or [1]
    return Loop(target.regrouped(shape), value.regrouped(shape))


def _shaped(loop: Loop) -> Iterator[Step]:
    loop = merged(loop)
    target, value = loop.target, loop.value
    if _repeats_costly_work(value):
        wide = empty(DType.FLOAT32, value.shape)
        yield from _shaped(Loop(wide, Tensor(value.shape, value.expr.children[0])))
        yield merged(Loop(target, Tensor(value.shape, value.expr.with_children((wide.expr,)))))
        return
    if _reduces_contiguous_rows(value):
        # With a last axis of size 1, the reduction runs through the lanes instead.
        axes = [*range(value.rank), None]
        target, value = target.permuted(axes), value.permuted(axes)

    rows = {axis for axis in range(value.rank - 1) if value.shape[axis] != 1}
    earlier: list[Loop] = []

    repeated: dict[Expr, Expr] = {}

    def note_if_repeated(node: Expr) -> Expr | None:
        is_costly = node.has_reduce or (cost(node) >= _WORTH_STORING and bool(node.axes))
        is_repeated = is_costly and not node.is_bound and not rows <= node.axes
        return repeated.setdefault(node, node) if is_repeated or _is_scalar(node, value) else None

    #: The loads of transposed copies, as a reduction along the row makes them.
    copies: dict[Expr, Expr] = {}

    def transpose_first(node: Expr) -> Expr | None:
        if isinstance(node, Load) and (found := _transposed(value.part(node))):
            earlier.append(found[0])
            copies[bound_along(node, -1)] = bound_along(found[1], -1)
            return found[1]
        return node if isinstance(node, Reduce) else None

    def reduce_copies(node: Expr) -> Expr | None:
        is_other = isinstance(node, Reduce) and node.extent != value.shape[-1]
        return node if is_other else copies.get(node)

    rewrite(value.expr, note_if_repeated)
    # Inner ones come first, so that one which holds another reads that from memory.
    stored: dict[Expr, Expr] = {}
    for node in filter(repeated.__contains__, walk(value.expr)):
        part = value.part(rewrite(node, stored.get))
        earlier.append(Loop(empty(node.dtype, part.shape), part))
        stored[node] = earlier[-1].target.expr
    expr = rewrite(value.expr, stored.get)
    if not value.is_view or value.part(value.expr) != value:
        expr = rewrite(rewrite(expr, transpose_first), reduce_copies)
    for step in earlier:
        yield from _shaped(step)
    yield Loop(target, Tensor(value.shape, expr))


def _is_scalar(node: Expr, value: Tensor) -> bool:
    """Whether a costly value is one number for each row, and would fill vectors across the rows."""
    if not node.axes or value.rank - 1 in node.axes or node.is_bound:
        return False
    if isinstance(node, Reduce):
        return all(stride_length(x.at.inner) > SHORT_STRIDE for x in loads(node.body) if x.axes)
    # A long row hides a function's time.
    return has_function(node) and not node.has_reduce and sym.lowest(value.shape[-1]) < _LONG_ROW


def _repeats_costly_work(value: Tensor) -> bool:
    """Whether it narrows a row whose reduction is costly, as a softmax of half floats does.

    A row of float32 holds the reduction's terms for the next pass. One of half floats cannot.
    """
    expr, last = value.expr, value.rank - 1
    if value.dtype not in HALVES or [child.dtype for child in expr.children] != [DType.FLOAT32]:
        return False
    return isinstance(expr, Compute) and any(
        term.is_bound and own_cost(term) >= _COSTLY
        for node in walk(expr)
        if isinstance(node, Reduce) and node.extent == value.shape[last] and last not in node.axes
        for term in walk(node.body)
    )


def _transposed(x: Tensor) -> tuple[Loop, Expr] | None:
    """For a large view of which each lane would read another cache line: a copy, and its load."""
    if not x.is_view or stride_length(x.strides[-1]) <= SHORT_STRIDE:
        return None
    axis = next((a for a, s in enumerate(x.strides) if is_flag(s)), None)
    is_large = sym.highest(x.shape[-1]) > _FEW_STREAMS and sym.highest(x.count) >= WORTH_TURNING
    if axis is None or not is_large:
        return None
    # An axis that turns out to be broadcast is copied once.
    flags = [sym.unequal(stride, 0) for stride in x.strides]
    shape = [sym.select(f, n, sym.minimum(n, 1)) for f, n in zip(flags, x.shape, strict=True)]
    copy = empty(x.dtype, shape)
    load = copy.restrided(x.shape, lambda old: map(operator.mul, old, flags))
    return Loop(copy, x.restrided(shape, lambda old: replaced(old, axis, 1))), load.expr


def _reduces_contiguous_rows(value: Tensor) -> bool:
    """Whether each result comes from a contiguous run of its own."""
    last = value.rank - 1
    return any(
        sym.highest(node.extent) >= SHORTEST_LANE_REDUCTION
        and any(stride_length(x.at.inner) == 1 and last in x.axes for x in loads(node.body))
        for node in walk(value.expr)
        if isinstance(node, Reduce) and last in node.axes
    )


def call_transposes(program: Program, target: Target) -> None:
    """A copy that changes the contiguous axis goes to the blocked kernel."""
    replacements: dict[Step, list[Step]] = {}
    for step in program.steps:
        if not (isinstance(step, Loop) and step.value.is_view and step.target.strides[-1] == 1):
            continue
        *outer, last = step.value.strides
        if 1 not in outer or sym.highest(last) <= 1:
            continue
        shape = step.value.shape
        if sym.highest(shape[outer.index(1)] * shape[-1]) >= _SMALLEST_TRANSPOSE:
            replacements[step] = [Transpose.of(step.value, step.target)]
    program.replace(replacements)
