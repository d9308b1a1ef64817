"""Moves the loop that reads a tuned kernel's result into that kernel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from omep.compilers.embedded.ir.calls import epilogue
from omep.compilers.embedded.ir.expr import Load, Strided, Tile, loads, rewrite
from omep.compilers.embedded.ir.steps import Call, Loop, Out, Program, Step
from omep.compilers.embedded.ir.tensor import Tensor, view
from omep.compilers.embedded.target import Target
from omep.graph import symbolic as sym


def fuse_epilogues(program: Program, target: Target) -> None:
    readers, writers = program.readers(), program.writers()
    order = {step: position for position, step in enumerate(program.steps)}
    replacements: dict[Step, list[Step]] = {}
    for step in program.steps:
        if not isinstance(step, Loop) or step.value.expr.has_reduce:
            continue
        producers = [
            producer
            for buffer in step.reads()
            if readers[buffer] == [step] and len(writers.get(buffer, ())) == 1
            if isinstance(producer := writers[buffer][0], Call)
        ]
        # The call moves down to the loop, so the latest one keeps its inputs alive the least.
        for call in sorted(producers, key=order.__getitem__, reverse=True):
            if fused := _fused(call, step):
                replacements[call], replacements[step] = [], [fused]
                break
    program.replace(replacements)


def _fused(call: Call, loop: Loop) -> Call | None:
    if call.columns is None:
        return None
    (result,) = call.targets()
    own = [load for load in loads(loop.value.expr) if load.buffer is result.buffer]
    if own != [view(result.buffer, loop.value.shape).expr] or loop.target.count != result.count:
        return None
    *rows, last = loop.value.shape
    runs = sym.exact_quotient(last, call.columns)
    if runs is None:
        return None
    value = loop.value.regrouped([*rows, runs, call.columns])
    expr = rewrite(value.expr, lambda node: Tile(node.dtype) if _reads(node, result) else None)
    matrix = loop.target.reshaped((sym.product(rows) * runs, call.columns))
    if (
        matrix is None
        or not matrix.has_unit_stride(1)
        or not (loop.target.covers_buffer or call.takes_row_stride)
        or loop.value.dtype.numpy.itemsize != result.dtype.numpy.itemsize
    ):
        if not call.hands_over:
            return None
        finish = epilogue(Tensor(value.shape, expr), loop.target.regrouped(value.shape))
        return Call(call.kernel, _without_result(call.fields) | {"epilogue": finish})
    fields = _writing_to(matrix, call.fields)
    if expr is Tile(result.dtype):
        return Call(call.kernel, fields)
    if call.takes_row_stride:
        fields["companion"] = _companion(Tensor(value.shape, expr), matrix)
    return Call(call.kernel, fields | {"epilogue": epilogue(Tensor(value.shape, expr))})


def _companion(value: Tensor, matrix: Tensor) -> Tensor | None:
    """An operand that lies as the result does, for the kernel to fetch ahead of the epilogue."""
    plain = (Tensor(value.shape, load) for load in loads(value.expr) if load.shift is None)
    operands = (operand.reshaped(matrix.shape) for operand in plain)
    return next((x for x in operands if x and x.strides == matrix.strides), None)


def _writing_to(matrix: Tensor, fields: Mapping[str, Any]) -> dict[str, Any]:
    changed = dict(fields)
    for name, field in fields.items():
        if isinstance(field, Mapping):
            changed[name] = _writing_to(matrix, field)
        elif isinstance(field, Out):
            at = Strided(matrix.load.at.offset, field.tensor.strides, 0)
            changed[name] = Out(Tensor(field.tensor.shape, Load(matrix.buffer, at, None)))
        elif name in ("out_pixel", "c_row") and matrix.shape[0] != 1:
            changed[name] = matrix.strides[0]
    return changed


def _without_result(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _without_result(field) if isinstance(field, Mapping) else field
        for name, field in fields.items()
        if not isinstance(field, Out)
    }


def _reads(node: object, result: Tensor) -> bool:
    return isinstance(node, Load) and node.buffer is result.buffer
