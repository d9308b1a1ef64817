"""Raises MatMul, Softmax and MatMul to the ``Attention`` step.

Whatever elementwise work lies between the first matmul and the softmax becomes its ``score_mod``,
so any scale, mask or bias fuses without a pattern of its own.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TypeVar

from omep.compilers.embedded.ir.arithmetic import compute
from omep.compilers.embedded.ir.attention import SCORE, Attention
from omep.compilers.embedded.ir.calls import Batch
from omep.compilers.embedded.ir.expr import Buffer, Compute, Const, Expr, loads, rewrite
from omep.compilers.embedded.ir.steps import Loop, MatMul, Program, Softmax, Step
from omep.compilers.embedded.ir.tensor import Tensor, replaced
from omep.compilers.embedded.selection.attention import fits_kernel
from omep.compilers.embedded.target import Target
from omep.graph import symbolic as sym
from omep.graph.model import DType
from omep.graph.symbolic import Size

StepKind = TypeVar("StepKind", bound=Step)


@dataclass(frozen=True)
class _Link:
    """How a step reads the dense stack of matrices that the step before it wrote."""

    #: ``None`` if it reads each matrix once, in order.
    batch: Batch | None
    #: 1, or 0 where the rows or the columns turn out to be broadcast.
    row_step: Size
    column_step: Size


def raise_attention(program: Program, target: Target) -> None:
    fusion = _Fusion(program)
    for step in program.steps:
        if isinstance(step, MatMul) and _is_of_float_views(step):
            fusion.try_at(step)
    program.replace(fusion.replacements)


def _is_of_float_views(step: MatMul) -> bool:
    is_float = step.a.dtype == step.b.format == DType.FLOAT32 and step.a.rank == step.target.rank
    return is_float and step.a.has_unit_stride(-1) and step.b.values.is_view


def _is_shared(scores: Tensor, weights: Tensor) -> bool:
    """Whether several heads take the same scores, which the kernel would compute for each."""
    uses = sym.exact_quotient(sym.product(weights.shape[:-2]), sym.product(scores.shape[:-2]))
    batch = zip(weights.shape[:-2], weights.strides[:-2], strict=True)
    repeats = (1 if uses is None else uses, *(size for size, stride in batch if stride == 0))
    return max(map(sym.lowest, repeats)) > 1


class _Fusion:
    def __init__(self, program: Program) -> None:
        self.readers, self.writers = program.readers(), program.writers()
        self.replacements: dict[Step, list[Step]] = {}

    def producer(self, buffer: Buffer, reader: Step, kind: type[StepKind]) -> StepKind | None:
        """The step that writes the buffer for this reader alone."""
        writer, *others = self.writers.get(buffer, [None])
        is_private = self.readers[buffer] == [reader] and not others
        is_free = writer not in self.replacements
        return writer if is_private and is_free and isinstance(writer, kind) else None

    def try_at(self, second: MatMul) -> None:
        guard = self.producer(second.a.buffer, second, Loop)
        guarded = guard and _nan_guarded(guard)
        softmax = self.producer(
            guarded or second.a.buffer, guard if guard and guarded else second, Softmax
        )
        if (
            softmax is None
            or softmax.value.expr.has_reduce
            # The kernel is made for many keys.
            or second.a.shape[-1] == 1
            or second.b.values.buffer is second.a.buffer
        ):
            return
        weights = _link(second.a, softmax.target)
        for load in loads(softmax.value.expr):
            first = self.producer(load.buffer, softmax, MatMul)
            if not (first and _is_of_float_views(first) and weights and load.shift is None):
                continue
            scores = _link(Tensor(softmax.value.shape, load), first.target)
            is_only_read = sum(x.buffer is load.buffer for x in loads(softmax.value.expr)) == 1
            sizes = first.a.shape[-1], second.b.values.shape[-1]
            # Heads of one element leave the kernel's tiles empty.
            fits = fits_kernel(*sizes) and sizes != (1, 1)
            fits = fits and not _is_shared(first.target, second.a)
            if scores and is_only_read and fits and second.a.shape[-2] == softmax.value.shape[-2]:
                shape, k = softmax.value.shape, first.b.values.swapped(-1, -2)
                score_mod, scale = _without_scale(rewrite(softmax.value.expr, {load: SCORE}.get))  # type: ignore[arg-type]
                attention = Attention(
                    second.target,
                    _with_rows(first.a, shape[-2], scores.row_step),
                    _with_rows(self.before_repeating(k), shape[-1], scores.column_step),
                    self.before_repeating(second.b.values),
                    scale,
                    score_mod=None if score_mod is SCORE else Tensor(shape, score_mod),
                    nan_is_zero=bool(guarded),
                    softmax_batch=weights.batch,
                    scores_batch=scores.batch,
                )
                self.replacements[second] = [attention]
                self.replacements |= {step: [] for step in (first, softmax, guard) if step}
                return

    def before_repeating(self, matrices: Tensor) -> Tensor:
        """Grouped-query attention copies each head several times. The kernel can share them."""
        copy, *others = self.writers.get(matrices.buffer, [None])
        if others or not isinstance(copy, Loop) or not copy.value.is_view:
            return matrices
        is_whole = matrices.covers_buffer and copy.target.covers_buffer
        return copy.value if is_whole and copy.value.shape[-2:] == matrices.shape[-2:] else matrices


def _with_rows(matrices: Tensor, rows: Size, step: Size) -> Tensor:
    shape = replaced(matrices.shape, -2, rows)
    return matrices.restrided(shape, lambda old: replaced(old, -2, old[-2] * step))


def _link(reading: Tensor, written: Tensor) -> _Link | None:
    if (
        not written.covers_buffer
        or reading.load.at.offset != 0
        or min(reading.rank, written.rank) < 2
    ):
        return None
    matrix = written.permuted([written.rank - 2, written.rank - 1])
    steps = []
    for size, read in zip(matrix.shape, reading.shape[-2:], strict=True):
        if (
            size != read
            and size != 1
            and not sym.broadcast_members(size) <= sym.broadcast_members(read)
        ):
            return None
        steps.append(1 if size == read else sym.unequal(size, 1))
    if reading.strides[-2:] != matrix.broadcast_to(reading.shape[-2:]).strides:
        return None
    strides = [sym.exact_quotient(stride, matrix.count) for stride in reading.strides[:-2]]
    whole = [stride for stride in strides if stride is not None]
    if len(whole) < len(strides):
        return None
    batch = Batch.over(reading.shape[:-2], whole)
    return _Link(None if batch.strides in ((), (1,)) else batch, *steps)


def _nan_guarded(loop: Loop) -> Buffer | None:
    """The buffer that the loop copies with zeros for NaN, as exports of masked attention do."""
    found = loads(loop.value.expr)
    if len(found) != 1 or not loop.target.covers_buffer or found[0].at is not loop.target.load.at:
        return None
    (x,) = found
    is_guard = loop.value.expr is compute("where", compute("not", compute("equal", x, x)), 0, x)
    return x.buffer if is_guard and x.shift is None else None


def _without_scale(score_mod: Expr) -> tuple[Expr, float]:
    """Take out a constant factor of the scores, which the kernel puts on the queries."""
    scale = 1.0
    while True:
        factors: dict[Expr, float] = {}

        def strip(node: Expr, factors: dict[Expr, float] = factors) -> Expr | None:
            if node is SCORE:
                factors[node] = math.nan
            elif isinstance(node, Compute) and node.op in ("mul", "div"):
                a, b = node.children
                a, b = (b, a) if node.op == "mul" and b is SCORE else (a, b)
                if a is SCORE and isinstance(b, Const) and 1e-6 < abs(b.value) < 1e6:
                    factors[node] = b.value if node.op == "mul" else 1 / b.value
                    return SCORE
            return None

        stripped = rewrite(score_mod, strip)
        if len(factors) != 1 or SCORE in factors:
            return score_mod, scale
        score_mod, scale = stripped, scale * factors.popitem()[1]
