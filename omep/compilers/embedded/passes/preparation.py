"""Moves all that depends on weights alone, packing above all, to the session's creation."""

from __future__ import annotations

from omep.compilers.embedded.ir.expr import Buffer
from omep.compilers.embedded.ir.steps import Loop, Program
from omep.compilers.embedded.ir.tensor import empty, view
from omep.compilers.embedded.target import Target
from omep.graph import symbolic as sym


def constant_buffers(program: Program) -> set[Buffer]:
    """The weights, and the buffers that follow from them alone."""
    constant = {b for step in program.steps for b in step.reads() if b.weight is not None}
    varying = set(program.outputs)
    for step in program.steps:
        is_fixed = all(isinstance(size, int) for size in step.sizes())
        if is_fixed and constant.issuperset(step.reads()) and varying.isdisjoint(step.writes()):
            constant.update(step.writes())
        else:
            varying.update(step.writes())
            constant.difference_update(step.writes())
    return constant


def split_off_preparation(program: Program, target: Target) -> None:
    constant = constant_buffers(program)
    steps, program.steps = program.steps, []
    for step in steps:
        is_early = bool(step.writes()) and constant.issuperset(step.writes())
        (program.preparation if is_early else program.steps).append(step)

    # ORT frees the weights, so those that a run reads as they are become copies.
    copies = []
    for buffer in program.readers():
        if buffer.weight is not None:
            flat = (sym.product(buffer.sizes),)
            original = empty(buffer.dtype, flat)
            original.buffer.weight, buffer.weight = buffer.weight, None
            copies.append(Loop(view(buffer, flat), original))
    program.preparation[:0] = copies
