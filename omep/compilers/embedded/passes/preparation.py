"""Moves all that depends on weights alone, packing above all, to the session's creation."""

from __future__ import annotations

from omep.compilers.embedded.ir.expr import Buffer
from omep.compilers.embedded.ir.steps import Program
from omep.compilers.embedded.target import Target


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
