"""The steps with which a run finds how many tokens of each sequence it must compute."""

from __future__ import annotations

import functools
import math

from omep.compilers.embedded.builder import Builder
from omep.compilers.embedded.ir.arithmetic import cast, compute, constant, from_size
from omep.compilers.embedded.ir.expr import Expr
from omep.compilers.embedded.ir.tensor import Tensor, empty, position, view
from omep.compilers.embedded.passes.padding.finite import MODERATE
from omep.compilers.embedded.passes.padding.grid import Grid
from omep.compilers.embedded.passes.padding.proof import KeyMask, Proof
from omep.graph import symbolic as sym
from omep.graph.model import DType

#: A key with a penalty below the first has no weight beside one with a penalty above the second.
_HIDDEN, _PLAIN = -1e30, -1e20


def _combined(b: Builder, op: str, flags: Tensor, kept: list[int]) -> Tensor:
    """Any (max) or all (min) along the other axes."""
    numbers = Tensor(flags.shape, cast(flags.expr, DType.INT32))
    total = b.reduce(op, numbers, [axis for axis in range(flags.rank) if axis not in kept])
    return Tensor(
        tuple(flags.shape[axis] for axis in kept),
        compute("less", 0, b.in_memory(total).permuted(kept).expr),
    )


def _either(flags: list[Tensor]) -> Tensor:
    exprs = (x.expr for x in flags)
    return Tensor(flags[0].shape, functools.reduce(functools.partial(compute, "or"), exprs))


def real_tokens(b: Builder, proof: Proof) -> Tensor:
    """By token, whether some query may see it."""
    seen = dict.fromkeys(x.penalties.map("less_equal", _HIDDEN).map("not") for x in proof.masks)
    return _either([_combined(b, "max", x, [0, x.rank - 1]) for x in seen])


def _let_through(b: Builder, is_open: Tensor, grid: Grid) -> Tensor:
    """By token, whether a gate is open; for all of them, if the gate broadcasts the batch."""
    found, (sequences, tokens) = _combined(b, "max", is_open, [0, 1]), grid.shape
    if grid.is_whole(*found.shape):
        return found
    fits = sym.product(map(sym.equal, found.shape, grid.shape))
    result = empty(DType.BOOL, grid.shape)
    for count, value in ((fits, found.expr), (1 - fits, constant(DType.BOOL, True))):
        b.store(result.sliced(0, 0, count * sequences), Tensor((count * sequences, tokens), value))
    return result


def _has_plain_keys(b: Builder, mask: KeyMask, ends: Tensor) -> Expr:
    """For each sequence, whether all its queries have a key that outweighs the hidden ones.

    A query that is dropped needs none. But it must stay finite, for no weight of 0 hides NaN.
    """
    penalties = mask.penalties
    # NaN spreads to the maximum, and then fails every comparison.
    best = b.in_memory(b.reduce("max", penalties, [penalties.rank - 1]))
    best = best.permuted(range(penalties.rank - 1))
    found = compute("less", _PLAIN, best.expr)
    if mask.drops_queries:
        end = ends.permuted([0, *[None] * (best.rank - 1)]).expr
        is_dropped = compute("less_equal", end, position(best.shape, -1).expr)
        if mask.may_give_nan:
            is_dropped = compute("and", is_dropped, compute("less", -math.inf, best.expr))
        found = compute("or", found, is_dropped)
    return _combined(b, "min", best.map("less", math.inf).map("and", found), [0]).expr


def _are_entries_moderate(b: Builder, proof: Proof) -> Tensor:
    verdict = Tensor((1,), constant(DType.INT32, 1))
    # Weights come first, so that they are tested once, when the session is made.
    for buffer in sorted(proof.entries, key=lambda buffer: buffer.weight is None):
        values = view(buffer, [sym.product(buffer.sizes)])
        is_small = compute("less", compute("abs", cast(values.expr, DType.FLOAT32)), MODERATE)
        least = b.reduce("min", Tensor(values.shape, cast(is_small, DType.INT32)), [0])
        verdict = b.in_memory(least.map("min", verdict.expr))
    return verdict.map("equal", 1)


def kept_lengths(b: Builder, proof: Proof, real: Tensor) -> Tensor:
    """Up to each sequence's last token that matters; or all of them, if a run-time test fails."""
    tokens = from_size(proof.grid.tokens.size)
    needed = _either([real, *(_let_through(b, x, proof.grid) for x in proof.flags)])
    after = needed.map("where", position(needed.shape, 1).map("add", 1).expr, 0)
    ends = b.reduce("max", after, [1]).map("max", proof.first_tokens).map("min", tokens)
    ends = b.in_memory(ends).permuted([0])
    holds = _are_entries_moderate(b, proof)
    for mask in proof.masks:
        holds = holds.map("and", _has_plain_keys(b, mask, ends))
    return b.dense(Tensor(ends.shape, compute("where", holds.expr, ends.expr, tokens)))
