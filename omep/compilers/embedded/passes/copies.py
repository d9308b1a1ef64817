"""Lets a matmul write its result where a copy would have put it, as when heads are merged."""

from __future__ import annotations

from dataclasses import replace

from omep.compilers.embedded.ir.steps import Loop, MatMul, Program, Step
from omep.compilers.embedded.target import Target


def write_matmuls_in_place(program: Program, target: Target) -> None:
    readers = program.readers()
    replacements: dict[Step, list[Step]] = {}
    for step in program.steps:
        if not isinstance(step, MatMul):
            continue
        copy, *others = readers[step.target.buffer]
        if others or not isinstance(copy, Loop) or not copy.value.is_view:
            continue
        order = [axis for axis in copy.value.memory_order() if copy.value.shape[axis] != 1]
        source, place = copy.value.permuted(order), copy.target.permuted(order)
        if not source.covers_buffer or source.shape != tuple(
            s for s in step.target.shape if s != 1
        ):
            continue
        place = place.regrouped(step.target.shape)
        if place.has_unit_stride(-1):
            replacements[step], replacements[copy] = [], [replace(step, target=place)]
    program.replace(replacements)
