"""Removes steps whose results nothing needs, such as the tensors behind shape arithmetic."""

from __future__ import annotations

from omep.compilers.embedded.ir.steps import Check, Program, Read
from omep.compilers.embedded.target import Target
from omep.graph import symbolic as sym
from omep.graph.substitution import innermost_first


def remove_dead_steps(program: Program, target: Target) -> None:
    buffers = set(program.outputs)
    atoms = sym.atoms_in(size for shape in program.outputs.values() for size in shape)
    live = []
    for step in reversed(program.steps):
        is_read = isinstance(step, Read) and sym.as_atom(step.symbol) in atoms
        if is_read or isinstance(step, Check) or not buffers.isdisjoint(step.writes()):
            live.append(step)
            buffers.update(step.reads())
            for size in step.sizes():
                atoms.update(innermost_first(size, atoms))
    program.steps = live[::-1]
