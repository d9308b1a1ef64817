"""Skips the padded tokens at the end of each sequence. ``docs/padding.md`` has the reasoning."""

from __future__ import annotations

import contextlib

from omep.compilers.embedded.builder import Builder
from omep.compilers.embedded.ir.attention import Attention
from omep.compilers.embedded.ir.expr import Buffer, loads
from omep.compilers.embedded.ir.steps import Program
from omep.compilers.embedded.ir.symbols import READ
from omep.compilers.embedded.passes.liveness import remove_dead_steps
from omep.compilers.embedded.passes.padding.grid import Extent, Grid
from omep.compilers.embedded.passes.padding.lengths import kept_lengths, real_tokens
from omep.compilers.embedded.passes.padding.packing import TokenPacking
from omep.compilers.embedded.passes.padding.proof import PaddingMattersError, Proof
from omep.compilers.embedded.target import Target
from omep.graph import symbolic as sym


def skip_padding(program: Program, target: Target) -> None:
    proof = _prove(program)
    if proof is None:
        return
    if not proof.shown or target.padding == "skip":
        _pack(program, proof, target)
        program.padding = "zeroed" if proof.shown else "skipped"
    elif target.padding == "exact":
        program.padding = "shown"


def _prove(program: Program) -> Proof | None:
    attention = _first_masked_attention(program)
    if attention is None:
        return None
    sequences, *_, keys = attention.scores_shape
    tokens = Extent(keys, program.steps)
    with contextlib.suppress(PaddingMattersError):
        return Proof(program, Grid(Extent(sequences, program.steps, tokens), tokens))
    return None


def _first_masked_attention(program: Program) -> Attention | None:
    """One in which the values of an input decide about each key of each sequence."""
    fed = {buffer for step in program.steps for buffer in step.reads() if buffer.input is not None}
    for step in program.steps:
        if not fed.isdisjoint(step.reads()):
            fed.update(step.writes())
        if isinstance(step, Attention) and step.target.rank > 2 and step.scores_shape[-1] != 1:
            masks = loads(step.score_mod.expr) if step.score_mod else []
            masks = [x for x in masks if step.target.rank - 1 in x.axes]
            masks += loads(step.key_lengths.expr) if step.key_lengths else []
            if any(x.buffer in fed for x in masks):
                return step
    return None


def _pack(program: Program, proof: Proof, target: Target) -> None:
    b = Builder(target)
    real = real_tokens(b, proof)
    # The lowering counts its symbols up from 0.
    total = sym.symbol(READ, -1, typical=sym.hint(sym.product(proof.grid.shape)))
    packing = TokenPacking(b, proof, kept_lengths(b, proof, real), total)

    # The lengths come first, after all that they need and every check that guards it.
    early = [step for step in program.steps if step not in proof.steps and proof.is_early(step)]
    made = {buffer: () for step in b.steps for buffer in step.writes()}
    head = Program([*early, *b.steps], {**made, Buffer(real.dtype, ()): (total,)})
    remove_dead_steps(head, target)
    steps, done = head.steps, set(head.steps)

    writers = program.writers()
    for step in program.steps:
        if step not in done:
            steps.append(packing.packed(proof.steps[step]) if step in proof.steps else step)
        for buffer in step.writes():
            if buffer in proof.exits and step is writers[buffer][-1]:
                steps.append(packing.unpacked(buffer, buffer, proof.exits[buffer]))
    zeroed = {buffer: Buffer(buffer.dtype, buffer.sizes) for buffer in proof.shown}
    steps += (packing.unpacked(old, new, None, real) for old, new in zeroed.items())
    program.steps = steps
    program.outputs = {zeroed.get(old, old): shape for old, shape in program.outputs.items()}
