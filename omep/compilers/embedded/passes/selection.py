"""Replaces each step that needs a kernel with the packing and the calls of a row of the table."""

from __future__ import annotations

from dataclasses import replace

from omep.compilers.embedded.builder import Builder
from omep.compilers.embedded.ir.steps import Program, Step
from omep.compilers.embedded.kernels.gemm.calls import Gemm
from omep.compilers.embedded.passes.preparation import constant_buffers
from omep.compilers.embedded.selection.table import SELECTED, select
from omep.compilers.embedded.target import Target
from omep.graph import symbolic as sym

#: So many bytes of weights stay in the last cache from one run to the next.
_CACHED_BYTES = 12 * 2**20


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
    weights = (buffer for buffer in program.readers() if buffer.weight is not None)
    if sum(sym.hint(sym.product(x.sizes)) * x.dtype.bits // 8 for x in weights) <= _CACHED_BYTES:
        gemms = (step for step in program.steps if isinstance(step, Gemm))
        program.replace({gemm: [replace(gemm, is_cached=True)] for gemm in gemms})
