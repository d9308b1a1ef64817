"""Writes into a cache of keys or values."""

from __future__ import annotations

from omep.compilers.embedded.builder import TIE, Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import cast, from_size
from omep.compilers.embedded.ir.tensor import Tensor, empty, replaced
from omep.compilers.embedded.ir.update import Update
from omep.compilers.embedded.ops.registry import Operation, Reads, operator
from omep.compilers.embedded.selection.table import emit_for_kernel
from omep.graph import symbolic as sym
from omep.graph.model import HALVES
from omep.graph.symbolic import Size

#: In microseconds.
_HEAD_LOSS = 1e-2


def updated(
    b: Builder, past: Tensor, new: Tensor, starts: Tensor, rows: Size, evicted: Tensor | None = None
) -> Tensor:
    """A cache of so many rows, in the past's type: its rows before the starts, and the new ones."""
    present = empty(past.dtype, replaced(past.shape, 2, rows))
    value = Tensor(new.shape, cast(new.expr, past.dtype))
    emit_for_kernel(b, Update(present, past, value, starts, truncates=True, evicted=evicted))
    return present


@operator("TensorScatter", reads=Reads.MEMORY, accepts=HALVES)
def lower_tensor_scatter(b: Builder, op: Operation) -> Tensor:
    cache, new, mode = op[0], op[1], op.attribute("mode", "linear")
    axis = op.axis(cache.rank, -2)
    starts = op.optional(2) or Tensor(cache.shape[:1], from_size(0))
    if (
        axis == 0
        or new.rank != cache.rank
        or starts.rank != 1
        or mode not in ("linear", "circular")
    ):
        raise UnsupportedError("the axis, a rank or the mode is not supported")
    rows, new_rows = cache.shape[axis], new.shape[axis]
    shape = replaced(cache.shape, axis, new_rows)
    for have, want in zip((*new.shape, *starts.shape), (*shape, shape[0]), strict=True):
        b.require_equal(have, want, "the sizes of the cache and the update")
    b.require(1 - sym.less(rows, new_rows), "the update is longer than the cache")
    starts = starts.restrided(shape[:1], lambda strides: strides)
    b.require_all(starts.map("less", 0).map("not"), "a write index is negative")
    if mode == "linear":
        fits = starts.map("less_equal", from_size(rows - new_rows))
        b.require_all(fits, "an update ends beyond the cache's {} rows", rows)

    def by_rows(x: Tensor) -> Tensor:
        heads, size = sym.product(shape[1:axis]), sym.product(shape[axis + 1 :])
        return b.reshape(x, (shape[0], heads, x.shape[axis], size))

    # ORT copies as fast, and takes less time to start on each head.
    b.expect_loss(new, TIE)
    b.gain -= sym.hint(sym.product(shape[:axis])) * _HEAD_LOSS
    result, new = empty(cache.dtype, cache.shape), new.restrided(shape, lambda strides: strides)
    if 0 not in result.shape:
        emit_for_kernel(b, Update(by_rows(result), by_rows(cache), by_rows(new), starts))
    return result
