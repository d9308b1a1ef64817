"""Replaces each step that needs a kernel with the packing and the calls of a row of the table."""

from __future__ import annotations

from omep.compilers.embedded.builder import Builder
from omep.compilers.embedded.ir.steps import Program, Step
from omep.compilers.embedded.passes.preparation import constant_buffers
from omep.compilers.embedded.selection.table import SELECTED, select
from omep.compilers.embedded.target import Target


class _Selector(Builder):
    def emit(self, step: Step) -> None:
        if isinstance(step, SELECTED):
            select(self, step).emit(self, step)
        else:
            super().emit(step)


def select_kernels(program: Program, target: Target) -> None:
    selector = _Selector(target)
    selector.varying.update(program.writers().keys() - constant_buffers(program))
    for step in program.steps:
        selector.emit(step)
    program.steps = selector.steps
