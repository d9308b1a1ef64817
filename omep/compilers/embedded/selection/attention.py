"""The kernels for attention, and for the update of its cache."""

from __future__ import annotations

from omep.compilers.embedded.builder import Builder, storing_cost
from omep.compilers.embedded.ir.attention import Attention
from omep.compilers.embedded.ir.calls import Epilogue, Out
from omep.compilers.embedded.ir.expr import Expr, Load, loads, rewrite
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.ir.update import Update
from omep.compilers.embedded.kernels.attention.calls import (
    LARGEST_HEAD,
    SOURCES,
    AttentionCall,
    Matrices,
)
from omep.compilers.embedded.kernels.update.calls import UpdateCall
from omep.compilers.embedded.selection import unfused_attention
from omep.compilers.embedded.selection.kernel import Kernel
from omep.compilers.embedded.selection.packing import with_contiguous_rows
from omep.graph import symbolic as sym
from omep.graph.model import DType
from omep.graph.symbolic import Size

#: Microseconds saved on a multiply-add, and at most on a score: long heads' products only tie.
_GAIN, _SCORE_GAIN = 4e-6, 5e-4
_MASK_PASSES = 2


def fits_kernel(*head_sizes: Size) -> bool:
    return all(isinstance(size, int) and 0 < size <= LARGEST_HEAD for size in head_sizes)


def _keys_or_values(b: Builder, x: Tensor) -> Matrices:
    is_transposed = x.is_view and 0 <= sym.lowest(x.strides[-2]) <= sym.highest(x.strides[-2]) == 1
    is_usable = is_transposed and x.dtype == DType.FLOAT32
    return Matrices.of(x if is_usable else with_contiguous_rows(b, x))


def _group(step: Attention) -> Size:
    """How many heads in a row have the same keys and values."""
    if min(step.k.rank, step.v.rank) < 3 or (step.key_lengths and step.k.rank == 3):
        return 1
    size = step.k.shape[-3]
    is_shared = all(x.shape[-3] == size and x.rank - 3 not in x.expr.axes for x in (step.k, step.v))
    stay_together = all(
        batch.strides[-1:] == (1,) and sym.exact_quotient(batch.sizes[-1], size) is not None
        for batch in (step.softmax_batch, step.scores_batch)
        if batch
    )
    return size if is_shared and stay_together else 1


def _across_queries(b: Builder, score_mod: Tensor) -> Epilogue:
    turned = score_mod.swapped(-1, -2)

    def along_queries(node: Expr) -> Expr | None:
        if isinstance(node, Load) and node.shift is None and sym.highest(node.at.strides[-1]) > 1:
            return with_contiguous_rows(b, Tensor(turned.shape, node)).expr
        return None

    return Epilogue.of(Tensor(turned.shape, rewrite(turned.expr, along_queries)))


def _gain(b: Builder, step: Attention) -> float:
    """A mask with a value for each score is copied and transposed, which few heads cannot repay."""
    scores = sym.hint(sym.product(step.scores_shape))
    gain = min(sym.hint(step.multiplications) * _GAIN, scores * _SCORE_GAIN)
    if mod := step.score_mod:
        masks = (mod.part(x) for x in loads(mod.expr) if x.axes >= {mod.rank - 2, mod.rank - 1})
        gain -= _MASK_PASSES * sum(storing_cost(x) for x in masks if not b.is_constant(x))
    return gain


def _fused(b: Builder, step: Attention) -> None:
    (*batch, queries, keys), score_mod = step.scores_shape, step.score_mod
    b.emit(
        AttentionCall(
            sequences=batch[0] if batch else 1,
            heads=sym.product(batch),
            group=_group(step),
            queries=queries,
            keys=keys,
            head_size=step.q.shape[-1],
            value_size=step.v.shape[-1],
            softmax_batch=step.softmax_batch,
            scores_batch=step.scores_batch,
            q=Matrices.of(with_contiguous_rows(b, step.q)),
            k=_keys_or_values(b, step.k),
            v=_keys_or_values(b, step.v),
            out=Matrices.of(step.target, is_written=True),
            scale=step.scale,
            causal=step.causal or None,
            window=step.window,
            clamps_window=step.clamps_window or None,
            query_starts=step.query_starts and b.dense(step.query_starts),
            query_lengths=step.query_lengths and b.dense(step.query_lengths),
            key_lengths=step.key_lengths and b.dense(step.key_lengths),
            key_rows=step.key_rows,
            query_rows=step.query_rows,
            sinks=step.sinks and b.dense(step.sinks),
            score_mod_across_queries=_across_queries(b, score_mod) if score_mod else None,
            score_mod_across_keys=Epilogue.of(score_mod) if score_mod else None,
            nan_is_zero=step.nan_is_zero or None,
            masked_is_zero=step.masked_is_zero or None,
        )
    )


def _update(b: Builder, step: Update) -> None:
    sequences, heads, rows, size = step.target.shape
    value, width = with_contiguous_rows(b, step.value), step.target.dtype.numpy.itemsize
    b.emit(
        UpdateCall(
            to=Out(step.target),
            base=None if 0 in step.base.shape else b.dense(step.base),
            sequences=sequences,
            heads=heads,
            rows=rows,
            row_bytes=size * width,
            base_rows=step.base.shape[2],
            value=value,
            new_rows=value.shape[2],
            sequence_stride=value.strides[0] * width,
            head_stride=value.strides[1] * width,
            row_stride=value.strides[2] * width,
            starts=b.dense(step.starts),
            evicted=step.evicted and b.dense(step.evicted),
            truncates=step.truncates,
        )
    )


ROWS = (
    Kernel(
        "attention",
        Attention,
        a=[DType.FLOAT32],
        b=SOURCES,
        applies=lambda b, step: fits_kernel(step.q.shape[-1], step.v.shape[-1]),
        emit=_fused,
        gain=_gain,
    ),
    Kernel(
        "unfused attention",
        Attention,
        a=[DType.FLOAT32],
        b=SOURCES,
        emit=unfused_attention.emit,
        # It works on every key of a cache, where ORT stops at the last one in use.
        gain=lambda b, step: -sym.hint(step.multiplications) * _GAIN * bool(step.key_lengths),
    ),
    Kernel("update", Update, a=list(DType), b=list(DType), emit=_update, gain=lambda b, step: 0),
)
