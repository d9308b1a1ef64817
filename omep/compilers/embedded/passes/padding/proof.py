"""Proves that padded tokens cannot reach a result, and says what a run must still look at.

Steps that treat each token by itself are *packed*, from the first matmul on, and so is attention
among their tokens. Every other reader of a packed buffer must be shown to read only its first
tokens, or only those that a gate lets through.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from omep.compilers.embedded.ir.arithmetic import compute
from omep.compilers.embedded.ir.attention import Attention
from omep.compilers.embedded.ir.calls import Batch
from omep.compilers.embedded.ir.expr import (
    Buffer,
    Const,
    Expr,
    Load,
    Reduce,
    Strided,
    loads,
    restride,
    rewrite,
    walk,
)
from omep.compilers.embedded.ir.steps import Loop, MatMul, Program, Read, Softmax, Step, sizes_of
from omep.compilers.embedded.ir.tensor import Tensor, empty
from omep.compilers.embedded.passes.padding.finite import Range, range_of
from omep.compilers.embedded.passes.padding.grid import (
    Extent,
    Grid,
    TokenLayout,
    loads_with_extents,
    reach,
    split_rows,
)
from omep.compilers.embedded.passes.padding.masks import Gate, gate_of, penalties_of
from omep.compilers.embedded.selection.attention import fits_kernel
from omep.graph import symbolic as sym
from omep.graph.symbolic import Atom, Size


class PaddingMattersError(Exception):
    """Padded tokens may reach a result."""


@dataclass(frozen=True)
class KeyMask:
    #: Over (sequences, ..., queries, keys).
    penalties: Tensor
    #: Whether the queries are the tokens, so that those of padded ones are dropped too.
    drops_queries: bool
    #: Whether a query whose scores are all minus infinity gets NaN, and not zeros.
    may_give_nan: bool


def by_token(matrices: Tensor) -> Tensor:
    """An operand of attention, over (sequences, tokens, heads ..., columns)."""
    last = matrices.rank - 1
    return matrices.permuted([0, last - 1, *range(1, last - 1), last])


class Proof:
    """Making one raises ``PaddingMattersError`` if it fails."""

    def __init__(self, program: Program, grid: Grid) -> None:
        self.grid = grid
        self._writers = program.writers()
        #: The packed steps. Loops and matmuls are given again, by token.
        self.steps: dict[Step, Step] = {}
        self.layouts: dict[Buffer, TokenLayout] = {}
        self.masks: dict[KeyMask, None] = {}
        #: The other buffers that packed steps read, which a run tests for wild values.
        self.entries: dict[Buffer, None] = {}
        #: The packed buffers that are needed whole, with what their padded tokens hold, if known.
        self.exits: dict[Buffer, Const | None] = {}
        #: The tokens that these need: so many of the first, and those flagged by token.
        self.first_tokens = 1
        self.flags: dict[Tensor, None] = {}
        #: The outputs in which padded tokens show.
        self.shown: list[Buffer] = []
        self._ranges: dict[Buffer, Range] = {}
        #: What is not known until packed steps have run.
        self._late: set[Buffer | Atom | None] = set()

        for step in program.steps:
            if not self._pack(step) and self._reads_packed(step):
                self._follow_out(step)
            if step in self.steps or not self.is_early(step):
                self._late.update(step.writes())
                self._late.update([sym.as_atom(step.symbol)] if isinstance(step, Read) else [])
        for buffer in self.layouts:
            if any(step not in self.steps for step in self._writers[buffer]):
                raise PaddingMattersError
            if buffer in program.outputs and not self._leaves_gated(buffer):
                self._require_whole(buffer)
                self.shown.append(buffer)
        if not (self.masks and self._are_early([], grid.shape)):
            raise PaddingMattersError

    def is_early(self, step: Step) -> bool:
        """Whether a step can run before all packed ones."""
        return self._are_early(step.reads(), step.sizes())

    def _are_early(self, buffers: Iterable[Buffer], sizes: Iterable[Size]) -> bool:
        return self._late.isdisjoint(buffers) and self._late.isdisjoint(sym.atoms_in(sizes))

    def _is_known(self, x: Tensor) -> bool:
        return self._are_early((load.buffer for load in loads(x.expr)), sizes_of(x))

    def _is_row_wise(self, x: Tensor) -> bool:
        """Whether each token of a tensor by token needs no other packed token."""
        return self._are_early([], sizes_of(x)) and all(
            self.grid.is_own_row(load, x.shape, self.layouts[load.buffer], extent)
            if load.buffer in self.layouts
            else load.buffer not in self._late
            for load, extent in loads_with_extents(x.expr)
        )

    def _reads_packed(self, step: Step) -> bool:
        return any(buffer in self.layouts for buffer in step.reads())

    def _pack(self, step: Step) -> bool:
        if isinstance(step, Attention):
            return self._pack_attention(step)
        if isinstance(step, MatMul):
            return self._pack_matmul(step)
        if isinstance(step, Loop | Softmax) and self._reads_packed(step):
            for arrange in self.grid.arrangements(step.target.shape):
                new = type(step)(arrange(step.target), arrange(step.value))
                is_across = new.target.strides[-1] != step.target.strides[-1] or new.target.rank < 3
                if isinstance(step, Softmax) and is_across:
                    continue
                if self._add_row_wise(step, new, new.target, new.value):
                    return True
        return False

    def _pack_matmul(self, step: MatMul) -> bool:
        shared = [*step.b.tensors(), *([step.a_zero] if step.a_zero else [])]
        if step.target.rank != 2 or not all(map(self._is_known, shared)):
            return False
        if step.a_zero and step.a_zero.expr.axes:
            return False
        for arrange in self.grid.arrangements(step.a.shape[:-1]) if step.a.rank == 2 else [None]:
            a = arrange(step.a) if arrange else step.a
            sequences, tokens = a.shape[:2]
            if a.rank == 3 and self.grid.sequences.admits(sequences):
                target = split_rows(step.target, sequences, tokens)
                new = replace(step, target=target, a=a)
                if self.grid.tokens.admits(tokens) and self._add_row_wise(step, new, target, a):
                    return True
        return False

    def _add_row_wise(self, step: Step, new: Step, target: Tensor, value: Tensor) -> bool:
        layout = self.grid.layout_of(target)
        if layout is None or not self._is_row_wise(value):
            return False
        known = range_of(value.expr, self._ranges)
        if not isinstance(step, Loop):
            known = Range.FINITE if known >= Range.FINITE else Range.UNKNOWN
        self._add_target(target.buffer, layout, known)
        self._add_entries(value.expr)
        self.steps[step] = new
        return True

    def _add_target(self, buffer: Buffer, layout: TokenLayout, known: Range) -> None:
        if self.layouts.setdefault(buffer, layout) != layout:
            raise PaddingMattersError
        earlier = self._ranges.get(buffer, known)
        are_comparable = earlier == known or min(earlier, known) >= Range.FINITE
        self._ranges[buffer] = min(earlier, known) if are_comparable else Range.UNKNOWN

    def _add_entries(self, expr: Expr) -> None:
        buffers = (load.buffer for load in loads(expr))
        self.entries |= {x: None for x in buffers if x not in self.layouts and x.dtype.bits > 8}

    def _is_packed_operand(self, x: Tensor) -> bool:
        is_usable = x.rank > 2 and x.has_unit_stride(-1) and x.buffer in self.layouts
        return is_usable and self._is_row_wise(by_token(x))

    def _pack_attention(self, step: Attention) -> bool:
        if not (self._is_packed_operand(step.k) and self._is_packed_operand(step.v)):
            return False
        if step.query_lengths or step.clamps_window or not _has_plain_batch(step):
            return False
        penalties, (sequences, *_, keys) = penalties_of(step), step.scores_shape
        if penalties is None or not self._is_known(penalties):
            return False
        fits = fits_kernel(step.q.shape[-1], step.v.shape[-1])
        are_finite = min(self._ranges[x.buffer] for x in (step.k, step.v)) >= Range.FINITE
        if not (fits and are_finite and self.grid.is_whole(sequences, keys)):
            return False
        target = by_token(step.target)
        is_packed = self.grid.tokens.is_whole(target.shape[1]) and self._is_packed_operand(step.q)
        layout = self.grid.layout_of(target) if is_packed else None
        if layout:
            is_finite = self._ranges[step.q.buffer] >= Range.FINITE
            self._add_target(target.buffer, layout, Range.FINITE if is_finite else Range.UNKNOWN)
        for x in filter(None, (step.sinks, None if layout else step.q)):
            self._follow_tensor(x)
        distinct = penalties.part(penalties.expr).shape[1:-1]
        shape = (self.grid.sequences.size, *distinct, self.grid.tokens.size)
        may_give_nan = not (step.nan_is_zero or step.masked_is_zero)
        self.masks[KeyMask(Tensor(shape, penalties.expr), bool(layout), may_give_nan)] = None
        self.steps[step] = step
        return True

    def _follow_out(self, step: Step) -> None:
        if isinstance(step, MatMul) and self._is_gated(_products(step)):
            return
        for x in step.sources():
            self._follow_tensor(x)

    def _follow_tensor(self, x: Tensor) -> None:
        def without_gated(node: Expr) -> Expr | None:
            terms = _terms(x.shape, node) if isinstance(node, Reduce) else Tensor(x.shape, node)
            return Const(node.dtype, 0) if not node.is_bound and self._is_gated(terms) else None

        for load, extent in loads_with_extents(rewrite(x.expr, without_gated)):
            if load.buffer in self.layouts and not self._leaves_gated(load.buffer):
                self._add_first_tokens(load, x, extent)

    def _add_first_tokens(self, load: Load, x: Tensor, extent: Size) -> None:
        layout, at = self.layouts[load.buffer], load.at
        # Whole groups and sequences lead to the same token.
        strides = [
            0 if sym.exact_quotient(stride, layout.tokens * layout.width) is not None else stride
            for stride in (at.offset, *at.strides, at.inner)
        ]
        low, high = reach(strides, (2, *x.shape, extent))
        if load.shift or low < 0 or high >= (sym.highest(layout.tokens) - 1) * layout.width:
            raise PaddingMattersError
        self.first_tokens = max(self.first_tokens, int(high) // layout.width + 1)
        self._add_exit(load.buffer)

    def _require_whole(self, buffer: Buffer) -> None:
        layout = self.layouts[buffer]
        sequences, tokens = self.grid.sequences, self.grid.tokens
        if not (sequences.spans(layout.sequences) and tokens.is_whole(layout.tokens)):
            raise PaddingMattersError

    def _add_exit(self, buffer: Buffer, otherwise: Const | None = None) -> None:
        self._require_whole(buffer)
        self.exits[buffer] = otherwise or self.exits.get(buffer)

    def _open_gate(self, x: Tensor, ranges: Mapping[Buffer, Range]) -> Gate | None:
        """If a tensor by token has a gate that tells tokens apart, keeps those that it lets by."""
        gate = gate_of(
            x.expr,
            lambda node: 1 in node.axes and self._is_known(Tensor(x.shape, node)),
            lambda node: range_of(node, ranges) >= Range.FINITE,
        )
        if gate:
            self.flags[Tensor((*x.shape[:2], *x.part(gate.is_open).shape[2:]), gate.is_open)] = None
        return gate

    def _leaves_gated(self, buffer: Buffer) -> bool:
        """Whether its padded tokens hold a constant, and so any reader may have them."""
        writer, *others = (self.steps.get(step) for step in self._writers[buffer])
        if others or not isinstance(writer, Loop):
            return False
        if gate := self._open_gate(writer.value, self._ranges):
            self._add_exit(buffer, gate.otherwise)
        return gate is not None

    def _is_gated(self, terms: Tensor | None) -> bool:
        """Whether a value is the same with zeros in the padded tokens of packed buffers."""
        if terms is None:
            return False
        packed = [x.buffer for x in loads(terms.expr) if x.buffer in self.layouts]
        ranges = {buffer: min(self._ranges[buffer], Range.NOT_NEGATIVE) for buffer in packed}
        for arrange in self.grid.arrangements(terms.shape, Extent.is_part_of) if packed else ():
            if self._is_row_wise(x := arrange(terms)) and self._open_gate(x, ranges):
                self._add_entries(x.expr)
                for buffer in packed:
                    self._add_exit(buffer)
                return True
        return False


def _has_plain_batch(step: Attention) -> bool:
    """Whether queries and keys have the target's heads, and its sequences or a broadcast one."""
    sequences, *heads = step.target.shape[:-2] or (0,)
    count, own = sym.product(heads), step.q.shape[0]
    if any(sym.product(x.shape[1:-2]) != count for x in (step.q, step.k, step.v)):
        return False
    if step.softmax_batch or step.scores_batch is None:
        return step.softmax_batch is None and step.target.rank > 2
    places = empty(step.q.dtype, (own, count)).broadcast_to((sequences, count))
    return vars(Batch.over(places.shape, places.strides)) == vars(step.scores_batch)


def _terms(shape: tuple[Size, ...], total: Reduce) -> Tensor | None:
    """What a reduction combines, along a new last axis."""
    if any(isinstance(node, Reduce) for node in walk(total.body)):
        return None
    expr = restride(total.body, lambda at: Strided(at.offset, (*at.strides, at.inner), 0))
    return Tensor((*shape, total.extent), expr)


def _products(step: MatMul) -> Tensor | None:
    """What a batched float matmul sums, over (batch ..., M, K, N)."""
    a, b = step.a, step.b.values
    if not (a.dtype == step.b.format and a.dtype.is_float and a.rank == b.rank > 2):
        return None
    axes = list(range(a.rank))
    left, right = a.permuted([*axes, None]), b.permuted([*axes[:-2], None, *axes[-2:]])
    return Tensor((*a.shape, b.shape[-1]), compute("mul", left.expr, right.expr))
