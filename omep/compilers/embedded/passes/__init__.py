"""Rewrites of a program, from what the operators emitted to what the renderer prints."""

from __future__ import annotations

from collections.abc import Callable

from omep.compilers.embedded.ir.steps import Program
from omep.compilers.embedded.passes.attention import raise_attention
from omep.compilers.embedded.passes.copies import read_halves_in_place, write_matmuls_in_place
from omep.compilers.embedded.passes.epilogues import fuse_epilogues
from omep.compilers.embedded.passes.idioms import join_idioms
from omep.compilers.embedded.passes.in_place import update_in_place
from omep.compilers.embedded.passes.liveness import remove_dead_steps
from omep.compilers.embedded.passes.loops import call_transposes, shape_loops
from omep.compilers.embedded.passes.padding import skip_padding
from omep.compilers.embedded.passes.preparation import split_off_preparation
from omep.compilers.embedded.passes.selection import select_kernels
from omep.compilers.embedded.passes.short_rows import fill_short_rows
from omep.compilers.embedded.passes.softmax import expand_softmax
from omep.compilers.embedded.target import Target

PASSES: tuple[Callable[[Program, Target], None], ...] = (
    remove_dead_steps,
    write_matmuls_in_place,
    raise_attention,
    read_halves_in_place,
    remove_dead_steps,
    skip_padding,
    select_kernels,
    expand_softmax,
    join_idioms,
    shape_loops,
    fuse_epilogues,
    call_transposes,
    fill_short_rows,
    update_in_place,
    split_off_preparation,
)
