"""Spares the copies that a kernel does not need, before it and after it."""

from __future__ import annotations

from dataclasses import replace

from omep.compilers.embedded.ir.attention import Attention
from omep.compilers.embedded.ir.expr import Buffer, Compute, Load
from omep.compilers.embedded.ir.steps import Loop, MatMul, Program, Step
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.target import Target
from omep.graph.model import HALVES, DType


def write_matmuls_in_place(program: Program, target: Target) -> None:
    """A matmul writes its result where a copy would have put it, as when heads are merged."""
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


def read_halves_in_place(program: Program, target: Target) -> None:
    """Attention reads keys and values of half floats as they are stored, not from wider copies."""
    writers = program.writers()
    replacements: dict[Step, list[Step]] = {}
    for step in program.steps:
        if isinstance(step, Attention):
            k, v = (_before_widening(x, writers) for x in (step.k, step.v))
            if k and v and k.dtype == v.dtype:
                replacements[step] = [replace(step, k=k, v=v)]
    program.replace(replacements)


def _before_widening(x: Tensor, writers: dict[Buffer, list[Step]]) -> Tensor | None:
    """The same view of the half floats, if a loop has widened each to the same offset."""
    if not x.has_unit_stride(-1):
        return None
    match writers.get(x.buffer):
        case [Loop(copy, Tensor(expr=Compute(op="cast", children=[Load(shift=None) as stored])))]:
            is_widened = x.dtype == DType.FLOAT32 and stored.dtype in HALVES
            # A weight is widened only once.
            if is_widened and stored.at is copy.load.at and stored.buffer.weight is None:
                return Tensor(x.shape, Load(stored.buffer, x.load.at, None))
    return None
