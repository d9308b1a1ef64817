"""Activation functions."""

from __future__ import annotations

import math
from collections.abc import Callable

from omep.compilers.embedded.builder import Builder
from omep.compilers.embedded.ir.arithmetic import compute, sigmoid
from omep.compilers.embedded.ir.expr import Expr
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.ops.math.elementwise import FLOATS
from omep.compilers.embedded.ops.registry import Operation, operator
from omep.graph.model import DType

Formula = Callable[[Expr, Operation], Expr]


def activation(op_type: str, domain: str = "") -> Callable[[Formula], Formula]:
    """Register a function of one float."""

    def register(formula: Formula) -> Formula:
        @operator(op_type, domain=domain)
        def lower(b: Builder, op: Operation) -> Tensor:
            op.require_types(*FLOATS)
            return Tensor(op[0].shape, formula(op[0].expr, op))

        return formula

    return register


def swish(x: Expr, alpha: float) -> Expr:
    return compute("mul", x, sigmoid(compute("mul", x, alpha)))


def leaky_relu(x: Expr, alpha: float) -> Expr:
    return compute("where", compute("less", x, 0), compute("mul", x, alpha), x)


def _softplus(x: Expr) -> Expr:
    small = compute("exp", compute("neg", compute("abs", x)))
    rounded = compute("add", small, 1)
    # What rounding took from 1 + small is given back, so that the tail keeps its digits.
    lost = compute("sub", small, compute("sub", rounded, 1))
    tail = compute("add", compute("log", rounded), compute("div", lost, rounded))
    return compute("add", compute("max", x, 0), tail)


def _elu(x: Expr, alpha: float, exponent: Expr) -> Expr:
    below = compute("mul", compute("sub", compute("exp", exponent), 1), alpha)
    return compute("where", compute("less", x, 0), below, x)


def gelu(x: Expr, *, by_tanh: bool) -> Expr:
    if by_tanh:
        scale = math.sqrt(2 / math.pi)
        slope = compute("fma", compute("mul", x, x), 0.044715 * scale, scale)
        gate = compute("tanh", compute("mul", x, slope))
    elif x.dtype == DType.FLOAT32:
        return compute("gelu", x)
    else:
        gate = compute("erf", compute("mul", x, math.sqrt(0.5)))
    return compute("mul", x, compute("fma", gate, 0.5, 0.5))


def _hard_sigmoid(x: Expr, alpha: float, beta: float) -> Expr:
    return compute("max", compute("min", compute("fma", x, alpha, beta), 1), 0)


@operator("Relu")
def lower_relu(b: Builder, op: Operation) -> Tensor:
    return op[0].map("max", 0)


@operator("PRelu")
def lower_prelu(b: Builder, op: Operation) -> Tensor:
    def prelu(x: Expr, slope: Expr) -> Expr:
        return compute("where", compute("less", 0, x), x, compute("mul", x, slope))

    return b.elementwise(prelu, op[0], op[1])


@activation("Sigmoid")
def _sigmoid(x: Expr, op: Operation) -> Expr:
    return sigmoid(x)


@activation("Gelu")
def _gelu(x: Expr, op: Operation) -> Expr:
    return gelu(x, by_tanh=op.attribute("approximate") == "tanh")


@activation("LeakyRelu")
def _leaky_relu(x: Expr, op: Operation) -> Expr:
    return leaky_relu(x, op.attribute("alpha", 0.01))


@activation("HardSigmoid")
def _hard_sigmoid_operator(x: Expr, op: Operation) -> Expr:
    return _hard_sigmoid(x, op.attribute("alpha", 0.2), op.attribute("beta", 0.5))


@activation("HardSwish")
def _hard_swish(x: Expr, op: Operation) -> Expr:
    return compute("mul", x, _hard_sigmoid(x, 1 / 6, 0.5))


@activation("Swish")
def _swish(x: Expr, op: Operation) -> Expr:
    return swish(x, op.attribute("alpha", 1.0))


@activation("Softplus")
def _softplus_operator(x: Expr, op: Operation) -> Expr:
    return _softplus(x)


@activation("Mish")
def _mish(x: Expr, op: Operation) -> Expr:
    return compute("mul", x, compute("tanh", _softplus(x)))


@activation("Softsign")
def _softsign(x: Expr, op: Operation) -> Expr:
    return compute("div", x, compute("add", compute("abs", x), 1))


@activation("Elu")
def _elu_operator(x: Expr, op: Operation) -> Expr:
    return _elu(x, op.attribute("alpha", 1.0), x)


@activation("Selu")
def _selu(x: Expr, op: Operation) -> Expr:
    curve = _elu(x, op.attribute("alpha", 1.6732632), x)
    return compute("mul", curve, op.attribute("gamma", 1.050701))


@activation("Celu")
def _celu(x: Expr, op: Operation) -> Expr:
    alpha = op.attribute("alpha", 1.0)
    return _elu(x, alpha, compute("div", x, alpha))


@activation("ThresholdedRelu")
def _thresholded_relu(x: Expr, op: Operation) -> Expr:
    return compute("where", compute("less", op.attribute("alpha", 1.0), x), x, 0)


@activation("Shrink")
def _shrink(x: Expr, op: Operation) -> Expr:
    bias, limit = op.attribute("bias", 0.0), op.attribute("lambd", 0.5)
    above = compute("where", compute("less", limit, x), compute("sub", x, bias), 0)
    return compute("where", compute("less", x, -limit), compute("add", x, bias), above)
