"""Finds chains of operations that are faster in one piece."""

from __future__ import annotations

import math

from omep.compilers.embedded.ir.arithmetic import compute, constant, sigmoid
from omep.compilers.embedded.ir.expr import Compute, Const, Expr, walk
from omep.compilers.embedded.ir.steps import Loop, Program
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.target import Target
from omep.graph.model import DType


def join_idioms(program: Program, target: Target) -> None:
    program.replace(
        {
            step: [Loop(step.target, Tensor(step.value.shape, _joined(step.value.expr)))]
            for step in program.steps
            if isinstance(step, Loop)
        }
    )


def _joined(expr: Expr) -> Expr:
    done: dict[Expr, Expr] = {}
    for old in walk(expr):
        node = old.with_children(tuple(done[child] for child in old.children))
        done[old] = (
            _as_gelu(node) or _as_sigmoid(node) or _as_gated(node) or _as_rounding(node) or node
        )
    return done[expr]


def _as_rounding(node: Expr) -> Expr | None:
    """Quantising and at once dequantising needs no integers."""
    match node:
        case Compute(op="cast", dtype=DType.FLOAT32, children=(whole,)):
            pass
        case _:
            return None
    zero = None
    if isinstance(whole, Compute) and whole.op == "sub":
        whole, zero = whole.children
    match whole:
        case Compute(op="cast", children=(Compute(op="quantized", children=(within, added)),)):
            if added is (zero or constant(DType.INT32, 0)):
                return compute("round_small", within)
    return None


def _sides(node: Expr, op: str) -> list[tuple[Expr, ...]]:
    """The operands of a commutative operation, in both orders."""
    is_that = isinstance(node, Compute) and node.op == op
    return [node.children, node.children[::-1]] if is_that else []


def _is_about(node: Expr, value: float) -> bool:
    return isinstance(node, Const) and math.isclose(node.value, value, rel_tol=2e-7)


def _scaled(node: Expr, factor: float) -> Expr | None:
    """What the node is so many times."""
    if isinstance(node, Compute) and node.op == "div" and _is_about(node.children[1], 1 / factor):
        return node.children[0]
    return next((x for x, by in _sides(node, "mul") if _is_about(by, factor)), None)


def _under_erf(node: Expr) -> Expr | None:
    """The x of ``erf(x / sqrt(2)) + 1``."""
    for erf, one in _sides(node, "add"):
        if isinstance(erf, Compute) and erf.op == "erf" and _is_about(one, 1):
            return _scaled(erf.children[0], math.sqrt(0.5))
    return None


def _as_gelu(node: Expr) -> Expr | None:
    """The half may go with the input, with the gate or with their product."""
    if node.dtype != DType.FLOAT32:
        return None
    forms: list[tuple[Expr | None, Expr | None]] = []
    for value, gate in _sides(node, "mul"):
        forms += [(_scaled(value, 0.5), gate), (value, _scaled(gate, 0.5))]
    if product := _scaled(node, 0.5):
        forms += [(value, gate) for value, gate in _sides(product, "mul")]
    for x, gating in forms:
        if x and gating and _under_erf(gating) is x:
            return compute("gelu", x)
    return None


def _as_sigmoid(node: Expr) -> Expr | None:
    match node:
        case Compute(op="div", children=(_, Compute(children=(Compute(children=(minus,)), _)))):
            for x in minus.children:
                if x.dtype == node.dtype == DType.FLOAT32 and node is sigmoid(x):
                    return compute("sigmoid", x)
    return None


def _as_gated(node: Expr) -> Expr | None:
    """A product with a sigmoid, as in SiLU, unless many elements share the sigmoid."""
    for value, factor in _sides(node, "mul"):
        is_own = factor.axes == node.axes and factor.is_bound == node.is_bound
        if is_own and isinstance(factor, Compute) and factor.op == "sigmoid":
            return compute("gated", value, *factor.children)
    return None
