"""Lets an output that is an input with a few changes be that input's own memory.

This saves the copy where the caller binds one buffer to both, as generators do with their cache.
It runs after every pass that moves steps.
"""

from __future__ import annotations

from dataclasses import replace

from omep.compilers.embedded.ir.calls import Out
from omep.compilers.embedded.ir.steps import Loop, Program, Step
from omep.compilers.embedded.kernels.update.calls import UpdateCall
from omep.compilers.embedded.target import Target


def update_in_place(program: Program, target: Target) -> None:
    readers, writers = program.readers(), program.writers()
    replacements: dict[Step, list[Step]] = {}
    for output in program.outputs:
        first, *later = writers[output]
        update = _as_update(first) if later else first
        if not isinstance(update, UpdateCall) or not update.base or not update.base.covers_buffer:
            continue
        base = update.base.buffer
        is_read_once = sum(x.buffer is base for x in update.sources()) == 1
        if base.input is not None and is_read_once and readers[base][-1] is first:
            replacements[first] = [replace(update, overwrites=base.input)]
    program.replace(replacements)


def _as_update(step: Step) -> UpdateCall | None:
    """A whole copy, such as a scatter starts with."""
    if not (isinstance(step, Loop) and step.target.covers_buffer and step.value.covers_buffer):
        return None
    size = step.target.count * step.target.dtype.numpy.itemsize
    return UpdateCall(to=Out(step.target), base=step.value, rows=1, row_bytes=size, base_rows=1)
