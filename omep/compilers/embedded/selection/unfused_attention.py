"""Attention as two matmuls and loops: for wide heads, and for operators that show their scores."""

from __future__ import annotations

import functools
import math

from omep.compilers.embedded.builder import Builder
from omep.compilers.embedded.ir.arithmetic import cast, compute, constant
from omep.compilers.embedded.ir.attention import MASKED, SCORE, Attention
from omep.compilers.embedded.ir.expr import Expr, rewrite
from omep.compilers.embedded.ir.steps import MatMul, Weights
from omep.compilers.embedded.ir.tensor import Tensor, empty, position
from omep.graph.model import DType


def _by_sequence(numbers: Tensor, rank: int) -> Expr:
    return numbers.permuted([0, *[None] * (rank - 1)]).expr


def _widened(x: Tensor) -> Tensor:
    return Tensor(x.shape, cast(x.expr, DType.FLOAT32))


def _is_seen(step: Attention) -> Expr:
    shape = step.scores_shape
    query, key = position(shape, -2).expr, position(shape, -1).expr
    conditions = [
        compute("less", place, _by_sequence(lengths, len(shape)))
        for place, lengths in ((query, step.query_lengths), (key, step.key_lengths))
        if lengths
    ]
    if step.query_starts:
        query = compute("add", query, _by_sequence(step.query_starts, len(shape)))
    if step.causal:
        conditions.append(compute("less_equal", key, query))
    if step.clamps_window and step.key_lengths:
        query = compute("min", query, _by_sequence(step.key_lengths.map("sub", 1), len(shape)))
    if step.window:
        conditions.append(compute("less", compute("sub", query, key), step.window))
    always: Expr = constant(DType.BOOL, True)
    return functools.reduce(functools.partial(compute, "and"), conditions, always)


def scaled_scores(b: Builder, step: Attention) -> Tensor:
    assert step.softmax_batch is None and step.scores_batch is None
    scores = empty(DType.FLOAT32, step.scores_shape)
    b.emit(MatMul(scores, step.q, Weights.plain(_widened(step.k).swapped(-1, -2))))
    return scores.map("mul", step.scale)


def masked_scores(step: Attention, scores: Tensor, hidden: Expr | float = -math.inf) -> Tensor:
    """After ``score_mod``, with ``hidden`` for the keys that a query does not see."""
    modified = step.score_mod.expr if step.score_mod else SCORE
    modified = rewrite(modified, lambda node: scores.expr if node is SCORE else None)
    return Tensor(scores.shape, compute("where", _is_seen(step), modified, hidden))


def weights_of(b: Builder, step: Attention, scores: Tensor) -> Tensor:
    """The softmax, of scaled scores."""
    x, keys = b.dense(masked_scores(step, scores)), [scores.rank - 1]
    peak = b.in_memory(b.reduce("max", x, keys).map("max", MASKED)).expr
    powers = x.map("sub", peak).map("exp_nonpositive")
    total = b.in_memory(b.reduce("add", powers, keys)).expr
    if step.sinks:
        sinks = b.reshape(step.sinks, (1, *x.shape[1:-2], 1, 1))
        total = sinks.map("sub", peak).map("exp").map("add", total).expr
    weights = powers.map("div", total).expr
    if step.masked_is_zero:
        weights = compute("where", compute("equal", peak, MASKED), 0, weights)
    return Tensor(x.shape, weights)


def emit(b: Builder, step: Attention) -> None:
    assert not step.nan_is_zero
    weights, v = weights_of(b, step, scaled_scores(b, step)), _widened(step.v)
    if step.key_lengths:
        # The unused part of a cache may hold anything, NaN included.
        is_used = position(v.shape, -2).map("less", _by_sequence(step.key_lengths, v.rank))
        v = Tensor(v.shape, compute("where", is_used.expr, v.expr, 0))
    b.emit(MatMul(step.target, b.dense(weights), Weights.plain(v)))
