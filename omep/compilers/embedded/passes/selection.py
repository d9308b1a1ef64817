"""Turns matrix products into calls of the GEMM kernel, and packs their constant weights."""

from __future__ import annotations

from omep.compilers.embedded.ir.calls import FEW_COLUMNS, batch_field, pack, unit_strides
from omep.compilers.embedded.ir.crossing import CrossedWeights, is_worth_crossing
from omep.compilers.embedded.ir.steps import Call, Loop, MatMul, Out, Program, Step
from omep.compilers.embedded.ir.tensor import Tensor, empty
from omep.compilers.embedded.passes.preparation import constant_buffers
from omep.compilers.embedded.target import Target
from omep.graph import symbolic as sym


def call_gemm(program: Program, target: Target) -> None:
    constant = constant_buffers(program)
    packs: dict[Tensor, Tensor] = {}
    crossed: dict[Tensor, CrossedWeights] = {}
    replacements: dict[Step, list[Step]] = {}
    for step in program.steps:
        if not isinstance(step, MatMul):
            continue
        steps = replacements[step] = []
        a, b, c = step.a, step.b, step.target
        matrix = b.arranged([b.rank - 2, b.rank - 1])
        is_constant = b.buffer in constant and not sym.atoms_in((*matrix.shape, *b.load.at.sizes()))
        is_shared = all(stride == 0 for stride in b.strides[:-2])
        is_narrow = sym.highest(b.shape[-1]) <= FEW_COLUMNS
        is_packed = is_constant and is_shared and not is_narrow
        if is_packed and c.rank == 2 and is_worth_crossing(c.shape[0], matrix, target):
            if matrix not in crossed:
                crossed[matrix] = CrossedWeights.of(matrix, target)
                steps.append(crossed[matrix].preparation)
            steps.append(crossed[matrix].product(a, c))
            continue
        if is_packed:
            if matrix not in packs:
                packs[matrix], packing = pack(matrix, target.panel)
                steps.append(packing)
        elif is_constant and is_shared and not matrix.has_unit_stride(0):
            by_column = empty(b.dtype, matrix.shape, (1, 0))
            steps.append(Loop(by_column, matrix))
            b = by_column.broadcast_to(b.shape)
        b_row, b_column = unit_strides(b)
        fields = {
            "batches": sym.product(c.shape[:-2]),
            "rows": c.shape[-2],
            "columns": c.shape[-1],
            "depth": a.shape[-1],
            "a": a,
            "a_batch": batch_field(a),
            "a_row": a.strides[-2],
            "b": packs[matrix] if is_packed else b,
            "b_batch": batch_field(b),
            "b_is_packed": is_packed,
            "b_row": b_row,
            "b_column": b_column,
            "c": Out(c),
            "c_batch": batch_field(c),
            "c_row": c.strides[-2],
        }
        steps.append(Call("gemm", fields, c.shape[-1] if c.covers_buffer else None))
    program.replace(replacements)
