"""Rewrites the packed steps for buffers that have one row for each token that is kept."""

from __future__ import annotations

from dataclasses import replace

from omep.compilers.embedded.builder import Builder
from omep.compilers.embedded.ir.arithmetic import compute, constant, from_size
from omep.compilers.embedded.ir.attention import Attention
from omep.compilers.embedded.ir.calls import Out
from omep.compilers.embedded.ir.expr import Buffer, Expr, Load, Strided, rewrite
from omep.compilers.embedded.ir.steps import Loop, MatMul, Read, Softmax, Step
from omep.compilers.embedded.ir.tensor import Tensor, empty, position, stretched, view
from omep.compilers.embedded.kernels.padding.calls import NumberTokensCall
from omep.compilers.embedded.passes.padding.proof import Proof, by_token
from omep.graph.model import DType
from omep.graph.symbolic import Size, Sym


class TokenPacking:
    def __init__(self, b: Builder, proof: Proof, lengths: Tensor, total: Sym) -> None:
        """Emits the steps that number the tokens, and give the symbol their total."""
        self._proof, self._lengths, self._total = proof, lengths, total
        sequences, tokens = proof.grid.shape
        starts = empty(DType.INT64, [sequences + 1])
        self._places = [empty(DType.INT64, [sequences * tokens]) for _ in range(2)]
        b.emit(
            NumberTokensCall(
                sequences=sequences,
                lengths=lengths,
                starts=Out(starts),
                sequence_of=Out(self._places[0]),
                position_of=Out(self._places[1]),
            )
        )
        b.emit(Read(total, starts.restrided((), lambda _: (), [sequences])))
        self._starts = starts.sliced(0, 0, sequences)
        self._buffers = {
            buffer: Buffer(buffer.dtype, (total, layout.row))
            for buffer, layout in proof.layouts.items()
        }

    def packed(self, step: Step) -> Step:
        if isinstance(step, Attention):
            return self._attention(step)
        if isinstance(step, MatMul):
            zero = step.a_zero and step.a_zero.restrided([1, 1], lambda _: (0, 0))
            return replace(step, target=self._rows(step.target), a=self._rows(step.a), a_zero=zero)
        assert isinstance(step, Loop | Softmax)
        return type(step)(self._rows(step.target), self._rows(step.value))

    def _rows(self, x: Tensor) -> Tensor:
        """From a tensor by token, one whose first axis counts the kept tokens."""
        grid, shape = self._proof.grid, (self._total, *x.shape[2:])
        along_rows = Strided(0, (1, *[0] * (len(shape) - 1)), 0)

        def split(at: Strided) -> tuple[Strided, list[Expr]]:
            """What the other axes add to an index, and what the token's old place does."""
            terms = []
            pairs = zip((grid.sequences, grid.tokens), self._places, strict=True)
            for axis, (extent, places) in enumerate(pairs):
                stride: Size = at.strides[axis]
                if not extent.is_whole(x.shape[axis]):
                    stride = stretched(stride, x.shape[axis], extent.size)
                if stride != 0:
                    place = Load(places.buffer, along_rows, None)
                    terms.append(compute("mul", place, from_size(stride)))
            return Strided(at.offset, (0, *at.strides[2:]), at.inner), terms

        def total(first: Expr, *others: Expr) -> Expr:
            return compute("add", first, total(*others)) if others else first

        def change(node: Expr) -> Expr | None:
            if isinstance(node, Strided):
                rest, terms = split(node)
                return total(rest, *terms)
            if not isinstance(node, Load):
                return None
            if layout := self._proof.layouts.get(node.buffer):
                at = layout.within_row(node.at, x.shape)
                assert at is not None
                at = Strided(at.offset, (layout.row, *at.strides), at.inner)
                return Load(self._buffers[node.buffer], at, None)
            rest, terms = split(node.at)
            terms += [rewrite(node.shift, change)] if node.shift else []
            return Load(node.buffer, rest, total(*terms) if terms else None)

        return Tensor(shape, rewrite(x.expr, change))

    def _matrices(self, x: Tensor) -> Tensor:
        """An operand of attention as the first sequence's. The kernel adds the others' rows."""
        rows = self._rows(by_token(x))
        sequences, tokens = self._proof.grid.shape
        shape = (sequences, *x.shape[1:-2], tokens, x.shape[-1])
        return rows.restrided(shape, lambda old: (0, *old[1:-1], old[0], old[-1]))

    def _attention(self, step: Attention) -> Attention:
        lengths = self._lengths
        step = replace(
            step,
            k=self._matrices(step.k),
            v=self._matrices(step.v),
            key_rows=self._starts,
            key_lengths=lengths.map("min", step.key_lengths.expr) if step.key_lengths else lengths,
            scores_batch=None,
        )
        if step.target.buffer not in self._buffers:
            return replace(step, q=step.q.broadcast_to((step.target.shape[0], *step.q.shape[1:])))
        q, target = self._matrices(step.q), self._matrices(step.target)
        return replace(step, q=q, target=target, query_rows=self._starts, query_lengths=lengths)

    def unpacked(
        self, buffer: Buffer, into: Buffer, otherwise: Expr | None, real: Tensor | None = None
    ) -> Loop:
        """Fills a buffer of the old layout. Tokens that are not real get zeros by default."""
        layout = self._proof.layouts[buffer]
        shape = (self._proof.grid.sequences.size, layout.groups, layout.tokens, layout.width)
        start, length = (x.permuted([0, None, None, None]) for x in (self._starts, self._lengths))
        token = position(shape, 2)
        # Both sides of a choice are computed, so the row must exist.
        row = token.map("min", length.map("sub", 1).expr).map("add", start.expr)
        within = view(self._buffers[buffer], (1, layout.groups, 1, layout.width)).load
        value = Load(within.buffer, within.at, row.map("mul", layout.row).expr)
        is_real = real.permuted([0, None, 1, None]) if real else token.map("less", length.expr)
        chosen = compute("where", is_real.expr, value, otherwise or constant(buffer.dtype, 0))
        axes = [0, 1, 2, 3] if layout.groups > 1 else [0, 2, 3]
        return Loop(view(into, shape).permuted(axes), Tensor(shape, chosen).permuted(axes))
