"""Arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from omep.compilers.embedded.builder import TIE, Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import cast, compute, constant
from omep.compilers.embedded.ir.expr import Compute, Const, Expr, loads
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.ops.registry import COMPUTED, Operation, operator
from omep.graph import symbolic as sym
from omep.graph.model import HALVES, DType

FLOATS = (DType.FLOAT32, DType.FLOAT64)
WIDE_NUMBERS = (*FLOATS, DType.INT32, DType.INT64)

#: Operators that are one operation of the IR, folded from the left over any further inputs.
_DIRECT = {
    "Add": "add",
    "Sum": "add",
    "Sub": "sub",
    "Mul": "mul",
    "Max": "max",
    "Min": "min",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Equal": "equal",
    "And": "and",
    "Or": "or",
    "Xor": "xor",
    "BitwiseAnd": "and",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
}
_MIRRORED = {"Greater": "less", "GreaterOrEqual": "less_equal"}
_FUNCTIONS = (
    *("Sqrt", "Exp", "Log", "Tanh", "Floor", "Ceil", "Round", "Sin", "Cos", "Tan"),
    *("Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
)

#: Inputs of one operator that a loop reads at once. More would overrun the CPU's prefetchers.
_MOST_OPERANDS = 16
#: Microseconds saved on each row to which a vector of such a length is broadcast.
_RUN_GAIN, _SHORT_RUNS = 8e-3, range(2, 65)

#: Constant exponents that need no logarithm. Integers have only the first few.
_POWERS: dict[float, Callable[[Expr], Expr]] = {
    0: lambda x: constant(x.dtype, 1),
    1: lambda x: x,
    2: lambda x: compute("mul", x, x),
    3: lambda x: compute("mul", compute("mul", x, x), x),
}
_FLOAT_POWERS: dict[float, Callable[[Expr], Expr]] = _POWERS | {
    4: lambda x: _POWERS[2](_POWERS[2](x)),
    -1: lambda x: compute("div", 1, x),
    0.5: lambda x: _root(x),
    -0.5: lambda x: compute("div", 1, _root(x)),
}


def _root(x: Expr) -> Expr:
    """As C's pow has it: the root of -0 is 0, and that of minus infinity is infinite."""
    root = compute("abs", compute("sqrt", x))
    return compute("where", compute("equal", x, -math.inf), math.inf, root)


def element_type(number: int) -> DType:
    """The type that an attribute asks for."""
    if number not in COMPUTED | HALVES:
        raise UnsupportedError("the result's type is not supported")
    return DType(number)


def is_nan(x: Expr) -> Expr:
    return compute("not", compute("equal", x, x))


def erf(x: Expr) -> Expr:
    if isinstance(x, Compute) and x.op == "div" and isinstance(divisor := x.children[1], Const):
        # Gelu's division by the root of 2. The last bit of the argument cannot show in erf.
        x = (
            compute("mul", x.children[0], compute("div", 1, divisor))
            if 1 < divisor.value < 2
            else x
        )
    return compute("erf", x)


def _folded(b: Builder, op: str, operands: list[Tensor]) -> Tensor:
    """Combine any number of operands from the left, in loops of a bounded size."""
    total = operands[0]
    for first in range(1, len(operands), _MOST_OPERANDS):
        total = b.elementwise(
            lambda *xs: functools.reduce(functools.partial(compute, op), xs),
            total if first == 1 else b.in_memory(total),
            *operands[first : first + _MOST_OPERANDS],
        )
    return total


@operator(*_DIRECT)
def lower_direct(b: Builder, op: Operation) -> Tensor:
    result = _folded(b, _DIRECT[op.type], op.present)
    if len(op.present) == 2 and (
        _has_short_runs(b, *op.present) or _has_short_runs(b, op[1], op[0])
    ):
        b.gain += sym.typical_count(result.shape[:-1]) * _RUN_GAIN
    return result


def _has_short_runs(b: Builder, x: Tensor, vector: Tensor) -> bool:
    """Whether ORT would make a call for each short row. After a matmul it has a bias instead."""
    is_short = vector.rank > 0 and vector.count == vector.shape[-1] and vector.count in _SHORT_RUNS
    return is_short and x.rank > 1 and x.innermost_axis() == x.rank - 1 and not b.follows_kernel(x)


@operator(*_MIRRORED)
def lower_mirrored(b: Builder, op: Operation) -> Tensor:
    return b.elementwise(lambda x, y: compute(_MIRRORED[op.type], y, x), op[0], op[1])


@operator("Mean")
def lower_mean(b: Builder, op: Operation) -> Tensor:
    op.require_types(*FLOATS)
    return _folded(b, "add", op.present).map("mul", 1 / len(op.present))


@operator(*_FUNCTIONS)
def lower_function(b: Builder, op: Operation) -> Tensor:
    op.require_types(*FLOATS)
    return op[0].map(op.type.lower())


@operator("Erf")
def lower_erf(b: Builder, op: Operation) -> Tensor:
    op.require_types(*FLOATS)
    return b.elementwise(erf, op[0])


@operator("Neg")
def lower_neg(b: Builder, op: Operation) -> Tensor:
    return op[0].map("neg")


@operator("Abs")
def lower_abs(b: Builder, op: Operation) -> Tensor:
    return op[0] if op[0].dtype.numpy.kind == "u" else op[0].map("abs")


@operator("Not", "BitwiseNot")
def lower_not(b: Builder, op: Operation) -> Tensor:
    return op[0].map("not") if op.type == "Not" else op[0].map("xor", -1)


@operator("Reciprocal")
def lower_reciprocal(b: Builder, op: Operation) -> Tensor:
    op.require_types(*FLOATS)
    return b.elementwise(lambda x: compute("div", 1, x), op[0])


@operator("Sign")
def lower_sign(b: Builder, op: Operation) -> Tensor:
    def sign(x: Expr) -> Expr:
        below = compute("where", compute("less", x, 0), -1, x)
        return compute("where", compute("less", 0, x), 1, below)

    if any(load.dtype in HALVES for load in loads(op[0].expr)):
        # ORT does not widen them, so there is no copy to spare.
        b.expect_loss(op[0], 1 + TIE)
    return b.elementwise(sign, op[0])


@operator("IsNaN")
def lower_is_nan(b: Builder, op: Operation) -> Tensor:
    return b.elementwise(is_nan, op[0])


@operator("IsInf")
def lower_is_inf(b: Builder, op: Operation) -> Tensor:
    op.require_types(*FLOATS)
    found: Expr = constant(DType.BOOL, False)
    for name, infinity in (("detect_positive", "inf"), ("detect_negative", "-inf")):
        if op.attribute(name, 1):
            found = compute("or", found, compute("equal", op[0].expr, float(infinity)))
    return Tensor(op[0].shape, found)


def _require_nonzero(b: Builder, divisor: Tensor) -> None:
    b.require_all(divisor.map("equal", 0).map("not"), "integer division by zero")


@operator("Div")
def lower_div(b: Builder, op: Operation) -> Tensor:
    if op[0].dtype.is_float:
        return b.elementwise(lambda x, y: compute("div", x, y), op[0], op[1])
    _require_nonzero(b, op[1])
    return b.elementwise(lambda x, y: compute("quotient", x, y), op[0], op[1])


@operator("Mod")
def lower_mod(b: Builder, op: Operation) -> Tensor:
    def with_sign_of_divisor(x: Expr, y: Expr) -> Expr:
        rest = compute("remainder", x, y)
        signs_differ = compute("xor", compute("less", rest, 0), compute("less", y, 0))
        is_off = compute("and", signs_differ, compute("not", compute("equal", rest, 0)))
        return compute("where", is_off, compute("add", rest, y), rest)

    if op[0].dtype.is_float:
        if op.attribute("fmod", 0):
            return b.elementwise(lambda x, y: compute("fmod", x, y), op[0], op[1])
        raise UnsupportedError("a float remainder needs fmod=1")
    _require_nonzero(b, op[1])
    if op.attribute("fmod", 0):
        return b.elementwise(lambda x, y: compute("remainder", x, y), op[0], op[1])
    return b.elementwise(with_sign_of_divisor, op[0], op[1])


@operator("Pow")
def lower_pow(b: Builder, op: Operation) -> Tensor:
    def power(x: Expr, y: Expr) -> Expr:
        simple = _FLOAT_POWERS if x.dtype.is_float else _POWERS
        if isinstance(y, Const) and y.value in simple:
            return simple[y.value](x)
        # The wider of the two types, as C++ picks it.
        wide = DType.FLOAT32 if x.dtype == y.dtype == DType.FLOAT32 else DType.FLOAT64
        return cast(compute("pow", cast(x, wide), cast(y, wide)), x.dtype)

    return b.elementwise(power, op[0], op[1])


@operator("Where", accepts=HALVES)
def lower_where(b: Builder, op: Operation) -> Tensor:
    return b.elementwise(lambda *xs: compute("where", *xs), op[0], op[1], op[2])


@operator("Clip")
def lower_clip(b: Builder, op: Operation) -> Tensor:
    x = op[0]
    # As in ORT, a missing bound is the largest finite number, and NaN is no bound.
    largest = float(np.finfo(x.dtype.numpy).max) if x.dtype.is_float else None
    for position, name, limit, sign in ((1, "min", "max", -1), (2, "max", "min", 1)):
        if (given := op.optional(position)) is not None:
            if given.rank > 1:
                raise UnsupportedError("a bound is no scalar")
            b.require_equal(given.count, 1, "the bound's size and 1")
            bound = b.reshape(given, ()).broadcast_to(x.shape).expr
            if largest:
                bound = compute("where", is_nan(bound), sign * math.inf, bound)
            x = x.map(limit, bound)
        elif largest:
            x = x.map(limit, op.attribute(name, sign * largest))
    return x


@operator("BitShift")
def lower_bit_shift(b: Builder, op: Operation) -> Tensor:
    def shift(x: Expr, by: Expr) -> Expr:
        bits = x.dtype.numpy.itemsize * 8
        fits = compute("and", compute("less_equal", 0, by), compute("less", by, bits))
        by = compute("where", fits, by, bits - 1)
        if op.attribute("direction") == "LEFT":
            return compute("where", fits, compute("shift_left", x, by), 0)
        shifted = compute("shift_right", x, by)
        return shifted if x.dtype.numpy.kind == "i" else compute("where", fits, shifted, 0)

    return b.elementwise(shift, op[0], op[1])


@operator("Cast", "CastLike", accepts=HALVES)
def lower_cast(b: Builder, op: Operation) -> Tensor:
    to = op[1].dtype if op.type == "CastLike" else element_type(op.attribute("to"))
    return Tensor(op[0].shape, cast(op[0].expr, to))
