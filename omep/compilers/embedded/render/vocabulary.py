"""How types, constants and operations are spelled in C."""

from __future__ import annotations

import math
from collections.abc import Iterable

from omep.compilers.embedded.ir.arithmetic import calls_libm
from omep.compilers.embedded.ir.expr import Compute, Const
from omep.graph.model import HALVES, DType

#: ``{T}`` is the element type of the last operand, as ``kernels/simd/vector.h`` names it.
#: Any other operation is a function of ``kernels/simd``, such as ``exp_f32``.
_OPERATIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "quotient": "QUOTIENT({T}, {0}, {1})",
    "remainder": "REMAINDER({T}, {0}, {1})",
    "abs": "__builtin_elementwise_abs({0})",
    "sqrt": "__builtin_elementwise_sqrt({0})",
    "floor": "__builtin_elementwise_floor({0})",
    "ceil": "__builtin_elementwise_ceil({0})",
    "round": "__builtin_elementwise_roundeven({0})",
    "round_small": "({0} + ROUNDER) - ROUNDER",
    "bf16_factor": "(vi16)bf16_factor({0})",
    "fma": "{0} * {1} + {2}",
    "less": "TRUTH({0} < {1})",
    "less_equal": "TRUTH({0} <= {1})",
    "equal": "TRUTH({0} == {1})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "shift_left": "{0} << {1}",
    "shift_right": "{0} >> {1}",
    "where": "SELECT({0}, {1}, {2})",
}

#: As ``kernels/simd/halves.h`` names them. They are cast to and from float32 alone.
_HALF_NAMES = {DType.FLOAT16: "f16", DType.BFLOAT16: "bf16"}


def element_type(dtype: DType) -> str:
    """In memory. A 16-bit float is moved as its bits, and only a cast looks into them."""
    if dtype in HALVES:
        return "u16"
    return "u8" if dtype == DType.BOOL else f"{dtype.numpy.kind}{dtype.numpy.itemsize * 8}"


def vector_type(dtype: DType) -> str:
    return "vbool" if dtype == DType.BOOL else f"v{element_type(dtype)}"


def integer(value: int) -> str:
    """An int64, wrapped as arithmetic at run time would wrap it."""
    value = (value + 2**63) % 2**64 - 2**63
    return "INT64_MIN" if value == -(2**63) else str(value)


def real(value: float) -> str:
    if math.isfinite(value):
        return repr(value)
    return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"


def splat(dtype: DType, scalar: str) -> str:
    if dtype == DType.BOOL:
        return f"(vbool)-({scalar} != 0)"
    return f"({vector_type(dtype)})({element_type(dtype)}){scalar}"


def literal(node: Const) -> str:
    if node.dtype in HALVES:
        return _cast(splat(DType.FLOAT32, real(node.value)), DType.FLOAT32, node.dtype)
    return splat(node.dtype, real(node.value) if node.dtype.is_float else integer(int(node.value)))


def operation(node: Compute, operands: list[str]) -> str:
    source = node.children[-1].dtype
    name = element_type(source)
    if node.op == "cast":
        return _cast(operands[0], source, node.dtype)
    if node.op == "quantized":
        return "CONVERT((vi32)({} + ROUNDER) + {}, {})".format(*operands, vector_type(node.dtype))
    if node.op == "bitcast":
        return f"({vector_type(node.dtype)}){operands[0]}"
    if node.op in _OPERATIONS:
        return _OPERATIONS[node.op].format(*operands, T=name)
    if calls_libm(node):
        call = f"__builtin_{node.op}({', '.join('xy'[: len(operands)])})"
        return f"EACH_LANE({name}, {operands[0]}, {operands[-1]}, {call})"
    return f"{node.op}_{name}({', '.join(operands)})"


def _cast(value: str, source: DType, target: DType) -> str:
    if source in HALVES:
        return f"widen_{_HALF_NAMES[source]}({value})"
    if target in HALVES:
        return f"narrow_{_HALF_NAMES[target]}({value})"
    if source == DType.BOOL:
        value = f"{value} & 1"
    elif source.is_float and target.numpy.itemsize < 4:
        # As scalar code does: out of range, the value wraps.
        value = f"CONVERT({value}, vi32)"
    elif source.is_float and target == DType.UINT32:
        value = f"CONVERT({value}, vi64)"
    return f"CONVERT({value}, {vector_type(target)})"


def indented(lines: Iterable[str]) -> list[str]:
    return ["  " + line for line in lines]


def vector_loop(index: str, first: str, end: str, is_whole: bool, lines: list[str]) -> list[str]:
    """Run the lines for each vector of a range. ``is_whole`` says that the last one is full."""
    macro = "FOR_WHOLE_VECTORS" if is_whole else "FOR_VECTORS"
    return [f"{macro}({index}, {first}, {end}, {{", *indented(lines), "})"]
