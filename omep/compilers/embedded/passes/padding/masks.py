"""What hides a token: the mask of an attention, or a factor or a choice on the way out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from omep.compilers.embedded.ir.arithmetic import compute, constant
from omep.compilers.embedded.ir.attention import SCORE, Attention
from omep.compilers.embedded.ir.expr import Compute, Const, Expr, walk
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.passes.padding.finite import MODERATE
from omep.compilers.embedded.selection.unfused_attention import masked_scores
from omep.graph.model import DType

#: None of these moves its result further than its operands move, but for rounding.
_STEADY = frozenset({"add", "sub", "neg", "min", "max", "tanh", "cast"})


def penalties_of(step: Attention) -> Tensor | None:
    """What becomes of a score of 0, over (sequences, ..., queries, keys).

    ``None`` unless other scores stay near that, so that a huge penalty is one for every score.
    """
    if step.score_mod:
        shape, whole = step.score_mod.shape, step.scores_shape
        if shape[1:-1] != whole[1:-1] or len(shape) != len(whole):
            return None
        scored: set[Expr] = {SCORE}
        for node in walk(step.score_mod.expr):
            if not scored.isdisjoint(node.children):
                if not _is_steady(node, scored):
                    return None
                scored.add(node)
    return masked_scores(step, Tensor(step.scores_shape, constant(DType.FLOAT32, 0)))


def _is_steady(node: Expr, scored: set[Expr]) -> bool:
    if not (isinstance(node, Compute) and node.dtype.is_float):
        return False
    if node.op in ("mul", "div"):
        factors = node.children[node.op == "div" :]
        return any(isinstance(x, Const) and 1 / MODERATE < abs(x.value) < MODERATE for x in factors)
    return node.children[0] not in scored if node.op == "where" else node.op in _STEADY


@dataclass(frozen=True)
class Gate:
    """An expression that is ``otherwise`` wherever ``is_open`` is false."""

    is_open: Expr
    otherwise: Const


def gate_of(
    expr: Expr, is_known: Callable[[Expr], bool], is_finite: Callable[[Expr], bool]
) -> Gate | None:
    """The gate, if the last operation is a product or a choice that a known value decides."""
    if not isinstance(expr, Compute):
        return None
    if expr.op == "mul":
        for value, factor in (expr.children, expr.children[::-1]):
            if is_known(factor) and is_finite(value):
                is_open = compute("not", compute("equal", factor, 0))
                return Gate(is_open, constant(expr.dtype, 0))
    if expr.op == "where" and is_known(expr.children[0]):
        condition, yes, no = expr.children
        if isinstance(no, Const):
            return Gate(condition, no)
        if isinstance(yes, Const):
            return Gate(compute("not", condition), yes)
    return None
