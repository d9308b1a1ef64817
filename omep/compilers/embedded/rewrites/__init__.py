"""Rewrites of a graph into one that computes the same and lowers better.

A rewrite keeps the inputs, the constants and the order of the outputs, because a region's library
knows them by position. A node that it makes takes the ``origin`` of the node that it serves.
"""

from __future__ import annotations

from collections.abc import Callable

from omep.compilers.embedded.rewrites.drop_unread_rows import drop_unread_rows
from omep.compilers.embedded.rewrites.narrow_scales import narrow_scales
from omep.compilers.embedded.rewrites.retype_activations import retype_activations
from omep.compilers.embedded.rewrites.tie_embeddings import tie_embeddings
from omep.compilers.embedded.rewrites.widen_halves import widen_halves
from omep.compilers.embedded.target import Target
from omep.graph.model import Graph

Rewrite = Callable[[Graph, Target], Graph]

#: These decide what can be compiled, so a survey runs them too. Values keep their names and shapes.
ENABLING: tuple[Rewrite, ...] = (widen_halves,)
#: All that a region goes through, in order.
REWRITES: tuple[Rewrite, ...] = (
    *ENABLING,
    tie_embeddings,
    narrow_scales,
    retype_activations,
    drop_unread_rows,
)
