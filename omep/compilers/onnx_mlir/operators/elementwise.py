"""Operators that work element by element."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import numpy as np

from omep.compilers.onnx_mlir.guard import at_most, from_c
from omep.compilers.onnx_mlir.program import StagedValue
from omep.compilers.onnx_mlir.site import (
    ANY,
    BOOL,
    BYTES,
    FLOAT32,
    FLOATS,
    INDICES,
    SIGNED,
    UNSIGNED,
    WIDE,
    Site,
    refuse_if,
    takes,
)
from omep.graph import symbolic as sym
from omep.graph.model import DType
from omep.graph.symbolic import Size

#: What the guard computes when the operands are sizes.
_ON_SIZES: dict[str, Callable[..., Size]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": sym.truncdiv,
    "Min": sym.minimum,
    "Max": sym.maximum,
    "Neg": operator.neg,
    "Not": lambda a: 1 - a,
    "And": operator.mul,
    "Or": sym.either,
    "Where": sym.select,
    "Equal": sym.equal,
    "Less": sym.less,
    "LessOrEqual": at_most,
    "Greater": lambda a, b: sym.less(b, a),
    "GreaterOrEqual": lambda a, b: at_most(b, a),
}


def _apply(site: Site, dtype: DType | None = None) -> StagedValue:
    result = site.output(site.broadcast(value.shape for value in site.present), dtype)
    if site.op_type not in _ON_SIZES or result.dtype == DType.INT32:
        return result
    on_sizes = np.frompyfunc(_ON_SIZES[site.op_type], len(site.present), 1)
    return site.follow(result, on_sizes, *site.present)


@takes("Acos Acosh Asin Asinh Atan Atanh Cos Cosh Sin Sinh Tan Tanh", FLOATS)
@takes("Ceil Floor Round Erf Exp Log Sqrt Reciprocal", FLOATS)
@takes("Elu Gelu HardSwish LeakyRelu Mish Selu Sigmoid", FLOATS)
@takes("Softsign ThresholdedRelu Shrink", FLOATS)
@takes("Abs Neg", FLOATS | SIGNED)
@takes("Mul", FLOATS | SIGNED)
@takes("Not And Or Xor", BOOL)
@takes("BitwiseNot BitwiseAnd BitwiseOr BitwiseXor", SIGNED)
def plain(site: Site) -> StagedValue:
    return _apply(site)


@takes("Add Sub", FLOATS | SIGNED)
def add(site: Site) -> StagedValue:
    """onnx-mlir's analysis takes ``x + 1`` to be one longer than ``x``, along the same axis.

    It would equate that size with any that really is one longer. So it must see none of those, here
    or in a Concat, and the axes must line up.
    """
    if site.op_type == "Sub" and site[1].mean_of is site[0]:
        # onnx-mlir would see a spelled-out LayerNormalization here, and put its own in its place.
        # After this equal sum, it fuses only the stable rest.
        return site.emit("Add", site[0], site.emit("Neg", site[1]))
    rank = max(site[0].rank, site[1].rank)
    for position, value in enumerate(site.present):
        if value.rank < rank and site.program.static_shape(value) is None:
            site[position] = site.emit("Unsqueeze", value, site.literal(range(rank - value.rank)))
    result = _apply(site)
    is_size = result.elements is not None and result.constant is None
    return site.hidden(result) if is_size else result


@takes("Celu HardSigmoid", FLOATS)
@takes("Sign", FLOATS | SIGNED)
def keeping_nan(site: Site) -> StagedValue:
    x, result = site[0], _apply(site)
    return site.emit("Where", site.emit("IsNaN", x), x, result) if x.dtype.is_float else result


@takes("Swish", FLOATS, since=24)
def swish(site: Site) -> StagedValue:
    x, alpha = site[0], site.literal(site.get("alpha", 1.0), site[0].dtype)
    return site.emit("Mul", x, site.emit("Sigmoid", site.emit("Mul", x, alpha)))


@takes("Softplus", FLOATS)
def softplus(site: Site) -> StagedValue:
    """onnx-mlir's overflows where the function has long been the identity."""
    x = site[0]
    return site.emit("Where", site.emit("Greater", x, site.literal(40, x.dtype)), x, _apply(site))


@takes("IsNaN IsInf", FLOATS)
@takes("Less LessOrEqual Greater GreaterOrEqual", FLOATS | SIGNED)
@takes("Equal", FLOATS | SIGNED | BOOL)
def predicate(site: Site) -> StagedValue:
    return _apply(site, DType.BOOL)


@takes("Where", ANY, typed=1)
def where(site: Site) -> StagedValue:
    return _apply(site, site[1].dtype)


@takes("BitShift", UNSIGNED)
def bit_shift(site: Site) -> StagedValue:
    return _apply(site)


@takes("Div", WIDE)
@takes("Mod", WIDE, limits="fmod only on floats")
def divide(site: Site) -> StagedValue:
    divisor, program = site[1], site.program
    if not divisor.dtype.is_float:
        site.only("fmod", 0)
        # The CPU traps, which would end the process.
        problem = "Integer division by zero"
        if divisor.constant is not None:
            refuse_if(not divisor.constant.all(), problem)
        elif program.is_at_hand(divisor):
            for size in site.sizes(1, "divisor"):
                site.guard.require(sym.unequal(size, 0), problem)
        else:
            tensor = f"&{program.tensor(divisor)}, {divisor.dtype.value}"
            site.guard.check("REQUIRE", f"!has_zero({tensor})", problem)
    return _apply(site)


@takes("Pow", FLOATS)
def power(site: Site) -> StagedValue:
    if site[1].dtype != site[0].dtype:
        site[1] = site.emit("Cast", site[1], to=site[0].dtype.value)
    return _apply(site)


@takes("PRelu", FLOATS)
def prelu(site: Site) -> StagedValue:
    x, zero = site[0], site.literal(0, site[0].dtype)
    return site.emit("Where", site.emit("Less", x, zero), site.emit("Mul", x, site[1]), x)


@takes("Sum Mean", FLOATS)
def total(site: Site) -> StagedValue:
    result = functools.reduce(lambda a, b: site.emit("Add", a, b), site.present)
    if site.op_type == "Mean":
        return site.emit("Div", result, site.literal(len(site.present), result.dtype))
    return result


@takes("Max Min", FLOATS | SIGNED)
def extreme(site: Site) -> StagedValue:
    if len(site.present) != 2:
        return functools.reduce(lambda a, b: site.emit(site.op_type, a, b), site.present)
    if not site[0].dtype.is_float:
        return _apply(site)
    # onnx-mlir's own Max and Min drop a NaN, which ORT passes on.
    a, b = site.present if site[0].constant is None else site.present[::-1]
    takes_b = site.emit("Less" if site.op_type == "Max" else "Greater", a, b)
    if b.constant is None or np.isnan(b.constant).any():
        takes_b = site.emit("Or", takes_b, site.emit("IsNaN", b))
    return site.emit("Where", takes_b, b, a)


@takes("Relu", FLOATS | SIGNED)
def relu(site: Site) -> StagedValue:
    return site.emit("Max", site[0], site.literal(0, site[0].dtype))


@takes("Clip", FLOATS | SIGNED)
def clip(site: Site) -> StagedValue:
    result = site[0]
    for position, op_type in ((1, "Max"), (2, "Min")):
        if (bound := site.optional(position)) is not None:
            site.guard.require_equal(sym.product(bound.shape), 1, "a bound is no scalar")
            result = site.emit(op_type, result, site.emit("Reshape", bound, site.literal([])))
    return result


@takes("Cast CastLike", ANY, limits="no float16, strings or types narrower than a byte")
def cast(site: Site) -> StagedValue:
    x, guard = site[0], site.guard
    target = site[1].dtype.value if site.op_type == "CastLike" else site.get("to")
    refuse_if(target not in ANY, f"onnx-mlir cannot cast to ONNX's type {target}")
    if target == x.dtype:
        return x
    if x.dtype == DType.BOOL:
        # onnx-mlir's vector code reads a tensor of bools as if it held eight to a byte.
        return site.emit("Where", x, *(site.literal(number, DType(target)) for number in (1, 0)))
    if x.dtype in SIGNED and target in UNSIGNED:
        # It cannot change the width and the sign at once.
        x = site.emit("Cast", x, to=DType[DType(target).name.removeprefix("U")].value)
    site.op_type, site.inputs, site.attributes = "Cast", [x], {"to": target}
    result = site.output(x.shape, DType(target))
    if target == DType.INT64 and x.constant is None and site.program.is_trackable(result):
        # onnx-mlir's analysis of sizes never ends if a Cast gives it a shape, as in models from
        # TensorFlow.
        result = site.hidden(result)

    def convert(size: Size) -> Size:
        if target == DType.BOOL:
            return sym.unequal(size, 0)
        if target != DType.INT32:
            return size
        if isinstance(size := guard.resolve(size), int):
            return (size + 2**31) % 2**32 - 2**31
        return from_c(f"(int32_t)({guard.text(size)})", signed=True)

    if target == DType.INT64 and x.dtype in INDICES:
        result.bounds = x.bounds
    return site.follow(result, np.frompyfunc(convert, 1, 1), x)


@takes("Identity", ANY)
def identity(site: Site) -> StagedValue:
    return site[0]


@takes("Dropout", FLOATS, limits="no training and no mask")
def dropout(site: Site) -> StagedValue:
    refuse_if(any(site.wanted[1:]), "onnx-mlir does not make the mask")
    is_training = site.optional(2) is not None and site.array(2, "training mode").any()
    refuse_if(is_training, "onnx-mlir does not train")
    return site[0]


def require_scalars(site: Site, *positions: int) -> None:
    for position in positions:
        if (value := site.optional(position)) is not None:
            count = site.guard.resolve(sym.product(value.shape))
            refuse_if(count != 1, "onnx-mlir quantizes only by whole tensors")
            site[position] = site.emit("Reshape", value, site.literal([]))


@takes("QuantizeLinear", FLOAT32, limits="one scale for the tensor; 8 bits")
def quantize(site: Site) -> StagedValue:
    site.only("block_size", 0)
    site.only("output_dtype", 0)
    require_scalars(site, 1, 2)
    if site.optional(2) is None:
        site[2] = site.literal(0, DType.UINT8)
    refuse_if(site[2].dtype not in BYTES, "onnx-mlir quantizes only to 8 bits")
    site.attributes.clear()
    return site.output(site[0].shape, site[2].dtype)


@takes("DequantizeLinear", BYTES, limits="one scale for the tensor")
def dequantize(site: Site) -> StagedValue:
    site.only("block_size", 0)
    require_scalars(site, 1, 2)
    site.attributes.clear()
    return site.output(site[0].shape, site[1].dtype)


@takes("DynamicQuantizeLinear", FLOAT32)
def dynamic_quantize(site: Site) -> list[StagedValue | None]:
    """Spelled out, because onnx-mlir's own divides by a scale of 0 if the input is all zeros."""
    x, emit = site[0], site.emit
    zero, one, levels = (site.literal(number, DType.FLOAT32) for number in (0, 1, 255))
    low = emit("Min", emit("ReduceMin", x, keepdims=0), zero)
    high = emit("Max", emit("ReduceMax", x, keepdims=0), zero)
    scale = emit(
        "Where", emit("Equal", low, high), one, emit("Div", emit("Sub", high, low), levels)
    )
    zero_point = emit("QuantizeLinear", emit("Neg", low), scale)
    return [emit("QuantizeLinear", x, scale, zero_point), scale, zero_point]
