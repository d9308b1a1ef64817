"""Makes expressions, folding what is known: this is how shape arithmetic becomes scalar code."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from omep.compilers.embedded.ir.expr import Compute, Const, Expr, Load, Scalar, Strided, dot, walk
from omep.graph import symbolic as sym
from omep.graph.model import HALVES, DType
from omep.graph.symbolic import Size

_PREDICATES = frozenset({"less", "less_equal", "equal"})
_SIZE_TYPES = (DType.INT64, DType.INT32, DType.BOOL)

_FOLD_SIZES: dict[str, Callable[..., Size]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": lambda a: sym.maximum(a, -a),
    "quotient": sym.truncdiv,
    "min": sym.minimum,
    "max": sym.maximum,
    "less": sym.less,
    "less_equal": lambda a, b: 1 - sym.less(b, a),
    "equal": sym.equal,
    "and": sym.minimum,
    "or": sym.maximum,
    "not": lambda a: 1 - a,
    "where": sym.select,
}

# Only what numpy rounds exactly as C does.
_FOLD_NUMBERS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
}

#: The functions of ``kernels/simd``, with rough cycles for a vector of float32.
_FUNCTION_COSTS = {
    **dict.fromkeys(("exp", "exp_nonpositive", "erf", "tanh", "gelu", "sigmoid", "gated"), 8),
    **dict.fromkeys(("log", "sin", "cos", "asin", "acos", "atan", "fmod"), 14),
    **dict.fromkeys(("tan", "sinh", "cosh", "asinh", "acosh", "atanh", "pow"), 40),
}
#: Those that have a form for float64, which takes about three times as long.
_FLOAT64_FUNCTIONS = frozenset({"exp", "exp_nonpositive", "log", "tanh", "sin", "cos", "fmod"})
_LIBM_COST = 150
#: Any other operation costs 1.
_COSTS = {"div": 4, "sqrt": 6, "quotient": 60, "remainder": 60}


def constant(dtype: DType, value: float) -> Const:
    """The value as that type holds it."""
    if dtype == DType.BOOL:
        return Const(dtype, bool(value))
    if dtype.is_float:
        with np.errstate(all="ignore"):
            near = np.float32(value) if dtype in HALVES else value
            return Const(dtype, float(dtype.numpy.type(near)))
    span = 1 << 8 * dtype.numpy.itemsize
    lowest = -span // 2 if dtype.numpy.kind == "i" else 0
    return Const(dtype, (int(value) - lowest) % span + lowest)


def reduction_identity(op: str, dtype: DType) -> Const:
    if op in ("add", "mul"):
        return constant(dtype, int(op == "mul"))
    if dtype.is_float:
        return constant(dtype, math.inf if op.startswith("min") else -math.inf)
    limits = np.iinfo(dtype.numpy)
    return constant(dtype, limits.max if op == "min" else limits.min)


def from_size(size: Size, dtype: DType = DType.INT64) -> Expr:
    if isinstance(size, int):
        return constant(dtype, size)
    return Scalar(dtype, size) if dtype in _SIZE_TYPES else cast(Scalar(DType.INT64, size), dtype)


def as_size(expr: Expr) -> Size | None:
    if isinstance(expr, Scalar):
        return expr.size
    return int(expr.value) if isinstance(expr, Const) and not expr.dtype.is_float else None


def _may_wrap(size: Size, dtype: DType) -> bool:
    """Symbolic sizes never wrap, so arithmetic with huge constants is left to the run."""
    limit = 2 ** (dtype.numpy.itemsize * 4 + 4)
    return not isinstance(size, int) and any(abs(scale) > limit for _, scale in size.terms)


def _passes_through_float32(source: DType, target: DType) -> bool:
    """As in ORT, where a float64 is rounded twice on its way to a 16-bit float."""
    return not HALVES.isdisjoint((source, target)) and DType.FLOAT32 not in (source, target)


def _is_cast_of(expr: Expr, source: DType) -> bool:
    return isinstance(expr, Compute) and expr.op == "cast" and expr.children[0].dtype == source


def widened(expr: Expr) -> Expr:
    """A 16-bit float as float32, and anything else as it is."""
    return cast(expr, DType.FLOAT32) if expr.dtype in HALVES else expr


def cast(expr: Expr, dtype: DType) -> Expr:
    if expr.dtype == dtype:
        return expr
    if isinstance(expr, Const) and (
        dtype.is_float or not expr.dtype.is_float or abs(expr.value) < 2**31
    ):
        return constant(dtype, expr.value)
    if dtype == DType.BOOL:
        return compute("not", compute("equal", expr, 0))
    if _passes_through_float32(expr.dtype, dtype):
        return cast(cast(expr, DType.FLOAT32), dtype)
    if expr.dtype == DType.FLOAT32 and dtype in HALVES and _is_cast_of(expr, dtype):
        return expr.children[0]
    if isinstance(expr, Scalar) and dtype in _SIZE_TYPES and not _may_wrap(expr.size, dtype):
        return Scalar(dtype, expr.size)
    return Compute("cast", dtype, (expr,))


def bitcast(expr: Expr, dtype: DType) -> Expr:
    """The same bits, as another type of the same width."""
    return Compute("bitcast", dtype, (expr,))


def bf16_factor(expr: Expr) -> Expr:
    """The int16 bits of the nearest bfloat16, except that no finite value becomes infinite."""
    if expr.dtype == DType.BFLOAT16:
        return bitcast(expr, DType.INT16)
    return Compute("bf16_factor", DType.INT16, (widened(expr),))


def nearest_plus(value: Expr, zero: Expr, dtype: DType) -> Expr:
    """A float32 rounded with ties to even, plus an int32. The sum must fit the narrow type."""
    return Compute("quantized", dtype, (value, zero))


def compute(op: str, *operands: Expr | float) -> Expr:
    """Apply an operation of the renderer's table. A number takes the other operands' type.

    Arithmetic on 16-bit floats is done in float32, and its result is rounded.
    """
    typed = operands[1:] if op == "where" else operands
    kind = next(operand.dtype for operand in typed if isinstance(operand, Expr))
    args = tuple(a if isinstance(a, Expr) else constant(kind, a) for a in operands)
    dtype = DType.BOOL if op in _PREDICATES else kind

    if op == "where" and isinstance(args[0], Const):
        return args[1] if args[0].value else args[2]
    if kind in HALVES and op != "where":
        return cast(compute(op, *map(widened, args)), dtype)
    if op in ("mul", "div", "quotient") and args[1] is constant(kind, 1):
        return args[0]
    if op in ("add", "sub") and not kind.is_float and args[1] is constant(kind, 0):
        return args[0]
    sizes = [as_size(arg) for arg in args]
    is_bitwise = op in ("and", "or") and kind != DType.BOOL
    if kind in _SIZE_TYPES and op in _FOLD_SIZES and None not in sizes and not is_bitwise:
        folded = _FOLD_SIZES[op](*sizes)
        if not _may_wrap(folded, dtype):
            return from_size(folded, dtype)
    values = [kind.numpy.type(arg.value) for arg in args if isinstance(arg, Const)]
    if op in _FOLD_NUMBERS and len(values) == len(args):
        with np.errstate(all="ignore"):
            return constant(dtype, _FOLD_NUMBERS[op](*values).item())
    return Compute(op, dtype, args)


def sigmoid(x: Expr) -> Expr:
    return compute("div", 1, compute("add", compute("exp", compute("neg", x)), 1))


def value_at(expr: Expr, index: tuple[int, ...]) -> Expr | None:
    """The constant or size at one index, if the compiler can tell."""
    if expr.has_reduce:
        return None
    values: dict[Expr, Expr] = {}
    for node in walk(expr):
        args = [values[child] for child in node.children]
        value: Expr | None = node
        if isinstance(node, Strided):
            value = from_size(node.offset + dot(node.strides, index))
        elif isinstance(node, Load):
            offset = as_size(args[0] if len(args) == 1 else compute("add", *args))
            value = node.buffer.known.get(offset) if isinstance(offset, int) else None
        elif isinstance(node, Compute):
            value = cast(args[0], node.dtype) if node.op == "cast" else compute(node.op, *args)
        if not isinstance(value, Const | Scalar):
            return None
        values[node] = value
    return values[expr]


def cost(expr: Expr) -> int:
    """Rough cycles of arithmetic for one vector of results, reductions counted once."""
    return sum(map(own_cost, walk(expr)))


def own_cost(node: Expr) -> int:
    if not isinstance(node, Compute):
        return 0
    if node.op not in _FUNCTION_COSTS:
        return _COSTS.get(node.op, 1)
    if calls_libm(node):
        return _LIBM_COST
    return _FUNCTION_COSTS[node.op] * (1 if node.dtype == DType.FLOAT32 else 3)


def has_function(expr: Expr) -> bool:
    """Whether it takes a function such as ``exp``, which costs more than a pass over memory."""
    return any(isinstance(node, Compute) and node.op in _FUNCTION_COSTS for node in walk(expr))


def calls_libm(node: Compute) -> bool:
    """Whether it is a function with no vector form, so that libm computes each lane."""
    is_wide = node.dtype == DType.FLOAT64
    return is_wide and node.op in _FUNCTION_COSTS and node.op not in _FLOAT64_FUNCTIONS
