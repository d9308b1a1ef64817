"""Turns each softmax that is no part of attention into loops."""

from __future__ import annotations

from omep.compilers.embedded.ir.arithmetic import compute
from omep.compilers.embedded.ir.steps import Loop, Program, Softmax, Step
from omep.compilers.embedded.ir.tensor import Tensor, empty, replaced
from omep.compilers.embedded.target import Target
from omep.graph import symbolic as sym
from omep.graph.symbolic import Size


def expand_softmax(program: Program, target: Target) -> None:
    replacements: dict[Step, list[Step]] = {}
    for step in program.steps:
        if isinstance(step, Softmax):
            x, steps = step.value, []
            if x.reduces_along(x.rank - 1):
                x = empty(x.dtype, x.shape)
                steps.append(Loop(x, step.value))
            is_short = target.has_short_rows(x.shape)
            if is_short != 1:
                steps.append(_along_rows(*(_only_if(t, 1 - is_short) for t in (step.target, x))))
            if is_short != 0:
                shape = replaced(
                    _only_if(x, is_short).shape, -1, sym.minimum(x.shape[-1], target.lanes)
                )
                steps += _across_rows(Tensor(shape, step.target.expr), Tensor(shape, x.expr))
            replacements[step] = [*steps]
    program.replace(replacements)


def _only_if(x: Tensor, condition: Size) -> Tensor:
    return Tensor(replaced(x.shape, 0, x.shape[0] * condition), x.expr)


def _powers(x: Tensor) -> Tensor:
    # A NaN needs no say in the maximum, for it spoils the sum.
    return x.map("sub", x.reduced("max_number", -1).expr).map("exp_nonpositive")


def _shares(powers: Tensor) -> Tensor:
    return powers.map("mul", compute("div", 1, powers.reduced("add", -1).expr))


def _along_rows(target: Tensor, x: Tensor) -> Loop:
    return Loop(target, _shares(_powers(x)))


def _across_rows(target: Tensor, x: Tensor) -> list[Loop]:
    """On a transposed copy, so that each row has a lane of its own."""
    rows = x if x.is_view else empty(x.dtype, x.shape)
    order = [x.rank - 1, *range(x.rank - 1)]
    columns, powers, shares = (empty(x.dtype, x.shape, order) for _ in range(3))
    return [
        *[Loop(rows, x)] * (rows is not x),
        Loop(columns, rows),
        Loop(powers, _powers(columns)),
        Loop(shares, _shares(powers)),
        Loop(target, shares),
    ]
