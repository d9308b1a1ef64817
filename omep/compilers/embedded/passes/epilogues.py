"""Moves the loop that reads a tuned kernel's result into that kernel."""

from __future__ import annotations

from omep.compilers.embedded.ir.calls import Epilogue, MatrixCall
from omep.compilers.embedded.ir.expr import Load, Tile, loads, rewrite
from omep.compilers.embedded.ir.steps import Loop, Program, Step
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
            if isinstance(producer := writers[buffer][0], MatrixCall)
        ]
        # The call moves down to the loop, so the latest one keeps its inputs alive the least.
        for call in sorted(producers, key=order.__getitem__, reverse=True):
            if fused := _fused(call, step):
                replacements[call], replacements[step] = [], [fused]
                break
    program.replace(replacements)


def _fused(call: MatrixCall, loop: Loop) -> MatrixCall | None:
    result = call.result()
    if result is None:
        return None
    own = [load for load in loads(loop.value.expr) if load.buffer is result.buffer]
    if own != [view(result.buffer, loop.value.shape).expr] or loop.target.count != result.count:
        return None
    (*rows, last), columns = loop.value.shape, result.shape[1]
    runs = sym.exact_quotient(last, columns)
    if runs is None:
        return None
    value, tile = loop.value.regrouped([*rows, runs, columns]), Tile(result.dtype)
    earlier = call.finish()
    computed = earlier.value.reshaped(value.shape) if earlier else Tensor(value.shape, tile)
    if computed is None:
        return None
    expr = rewrite(value.expr, lambda node: computed.expr if _reads(node, result) else None)
    value = Tensor(value.shape, expr)

    matrix = loop.target.reshaped((sym.product(rows) * runs, columns))
    if matrix and matrix.has_unit_stride(1) and value.dtype.bits == result.dtype.bits:
        epilogue = None if expr is tile else Epilogue.of(value)
        if in_place := call.finished(matrix, epilogue, _companion(value, matrix)):
            return in_place
    return call.finished(None, Epilogue.of(value, loop.target.regrouped(value.shape)), None)


def _companion(value: Tensor, matrix: Tensor) -> Tensor | None:
    """An operand that lies as the result does, for the kernel to prefetch for the epilogue."""
    plain = (Tensor(value.shape, load) for load in loads(value.expr) if load.shift is None)
    operands = (operand.reshaped(matrix.shape) for operand in plain)
    return next((x for x in operands if x and x.strides == matrix.strides), None)


def _reads(node: object, result: Tensor) -> bool:
    return isinstance(node, Load) and node.buffer is result.buffer
