"""The step that every form of attention becomes."""

from __future__ import annotations

from dataclasses import dataclass

from omep.compilers.embedded.ir.arithmetic import constant
from omep.compilers.embedded.ir.calls import Batch
from omep.compilers.embedded.ir.expr import Tile
from omep.compilers.embedded.ir.steps import Step
from omep.compilers.embedded.ir.tensor import Shape, Tensor
from omep.graph import symbolic as sym
from omep.graph.model import DType
from omep.graph.symbolic import Size

#: In a ``score_mod``, the scaled score.
SCORE = Tile(DType.FLOAT32)
#: The lowest float32, which masks add to a score.
MASKED = constant(DType.FLOAT32, -3.4028234663852886e38)


@dataclass(frozen=True, eq=False)
class Attention(Step):
    """``target = softmax(score_mod(scale * q @ k.T)) @ v``, over the keys that each query sees.

    Each tensor is a batch of matrices with a row for each token. The first batch axis counts the
    sequences. Heads that share keys and values lie along the last, where those have stride 0.
    """

    target: Tensor
    q: Tensor
    #: float32, or both of one 16-bit type.
    k: Tensor
    v: Tensor
    scale: float
    #: Whether a query sees no key after its own position.
    causal: bool = False
    #: If causal, how many keys a query sees at most, its own included.
    window: int | None = None
    #: Whether the window of a query that lies beyond the last key ends at that key.
    clamps_window: bool = False
    #: These three have an int64 for each sequence. This is its first query's position, or else 0.
    query_starts: Tensor | None = None
    #: Later queries give zeros.
    query_lengths: Tensor | None = None
    #: Later keys are never read. None is negative, or exceeds the number of keys.
    key_lengths: Tensor | None = None
    #: For sequences that are packed one after another, the row at which each starts: in k and v,
    #: and in q and the target. Rows beyond a sequence's length are then not its own to touch.
    key_rows: Tensor | None = None
    query_rows: Tensor | None = None
    #: A function of ``SCORE`` over (batch, queries, keys), such as a mask, a bias or a soft cap.
    score_mod: Tensor | None = None
    #: For each head of a sequence, a score that joins the softmax and has no value.
    sinks: Tensor | None = None
    #: Whether a softmax that is NaN counts as zeros.
    nan_is_zero: bool = False
    #: Whether a query with no score above ``MASKED`` gives zeros.
    masked_is_zero: bool = False
    #: Spelled-out attention may reshape and broadcast its batch on the way. These then lead from a
    #: position in the target's batch to one in the softmax's, and from that to one in q's and k's.
    softmax_batch: Batch | None = None
    scores_batch: Batch | None = None

    def sources(self) -> tuple[Tensor, ...]:
        lengths = self.query_starts, self.query_lengths, self.key_lengths
        rows = self.key_rows, self.query_rows
        given = self.q, self.k, self.v, *lengths, *rows, self.score_mod, self.sinks
        return tuple(x for x in given if x is not None)

    def targets(self) -> tuple[Tensor, ...]:
        return (self.target,)

    def own_sizes(self) -> tuple[Size, ...]:
        maps = (batch for batch in (self.softmax_batch, self.scores_batch) if batch)
        return tuple(size for batch in maps for size in (*batch.sizes, *batch.strides))

    @property
    def scores_shape(self) -> Shape:
        return (*self.target.shape[:-1], self.v.shape[-2])

    @property
    def multiplications(self) -> Size:
        return sym.product(self.scores_shape) * (self.q.shape[-1] + self.v.shape[-1])
