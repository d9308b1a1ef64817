"""GroupQueryAttention's ``sliding_window_cache``, which holds only the latest tokens.

Its rows are in order, and start at row 0. When it is full, the oldest leave, so many at once that
just one window remains.
"""

from __future__ import annotations

from dataclasses import dataclass

from omep.compilers.embedded.builder import Builder
from omep.compilers.embedded.ir.arithmetic import compute, from_size
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.ops.nn.cache import updated
from omep.graph import symbolic as sym
from omep.graph.symbolic import Size


@dataclass(frozen=True)
class Keys:
    """Keys and values to attend to, for the first so many sequences."""

    sequences: Size
    k: Tensor
    v: Tensor
    starts: Tensor
    lengths: Tensor


def _held(tokens: Tensor, capacity: Size, window: int) -> Tensor:
    """How many rows are in use after so many tokens."""
    period = from_size(capacity - window + 1)
    since_full = tokens.map("sub", from_size(capacity + 1)).map("max", 0)
    evictions = since_full.map("quotient", period).map("add", 1)
    rest = tokens.map("sub", compute("mul", evictions.expr, period))
    return tokens.map("less_equal", from_size(capacity)).map("where", tokens.expr, rest.expr)


def slide(
    b: Builder, pasts: list[Tensor], new: list[Tensor], tokens: Tensor, window: int
) -> tuple[Keys, Keys]:
    """The present cache, and a copy without evictions. One of them has no sequences.

    ``tokens`` counts those of each sequence, the new ones included.
    """
    (batch, _, capacity, _), count = pasts[0].shape, new[0].shape[2]
    message = "a cache of {} is shorter than the window of {}"
    b.require(1 - sym.less(capacity, window), message, capacity, window, argument=True)
    before = b.dense(_held(tokens.map("sub", from_size(count)), capacity, window))
    after = b.dense(_held(tokens, capacity, window))
    unevicted = before.map("add", from_size(count))

    # Several queries may need rows that they themselves evict. They then read the copy.
    (longest,) = b.sizes(b.reduce("max", unevicted, [0]))
    staged = batch * sym.less(1, count) * sym.less(capacity, longest)
    k, v = pasts
    if staged != 0:
        rows = sym.maximum(longest, 0)
        k, v = (
            updated(b, past.sliced(0, 0, staged), x.sliced(0, 0, staged), before, rows)
            for past, x in zip(pasts, new, strict=True)
        )
    copy = Keys(staged, k, v, before, unevicted)

    evicted = unevicted.map("sub", after.expr)
    k, v = (updated(b, *pair, before, capacity, evicted) for pair in zip(pasts, new, strict=True))
    return Keys(batch - staged, k, v, after.map("sub", from_size(count)), after), copy
