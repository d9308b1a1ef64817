"""Operators that change an image's size. A resized image is read through tables of offsets."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import cast, compute, constant, from_size
from omep.compilers.embedded.ir.expr import Expr
from omep.compilers.embedded.ir.tensor import Tensor, empty, position, replaced
from omep.compilers.embedded.ops.conv import sliding
from omep.compilers.embedded.ops.registry import Operation, Reads, normal_axes, operator
from omep.compilers.embedded.selection.conv_costs import microseconds
from omep.graph import symbolic as sym
from omep.graph.model import DType
from omep.graph.symbolic import Size

_FLOAT = DType.FLOAT32
#: ORT takes a coordinate this close to halfway between two pixels to be halfway.
_TIE = 1e-6


@dataclass(frozen=True)
class _Stretch:
    size: Size
    outputs: Size
    scale: Expr
    #: Whether the axis is known to get shorter.
    shrinks: bool = False


def _by_scale(b: Builder, size: Size, scale: float) -> _Stretch:
    if not 0 < scale < 2**16:
        raise UnsupportedError("a scale is out of range")
    factor = constant(_FLOAT, scale)
    if scale.is_integer():
        return _Stretch(size, size * int(scale), factor)
    outputs = cast(compute("mul", from_size(size, _FLOAT), factor), DType.INT64)
    return _Stretch(size, b.sizes(Tensor((), outputs))[0], factor, scale < 1)


def _by_size(b: Builder, size: Size, outputs: Size) -> _Stretch:
    if outputs == size:
        return _Stretch(size, size, constant(_FLOAT, 1))
    agree = sym.equal(sym.equal(size, 0), sym.equal(outputs, 0))
    b.require(agree, "size {} cannot be resized to {}", size, outputs)
    scale = compute("div", *(from_size(n, _FLOAT) for n in (outputs, size)))
    return _Stretch(size, outputs, scale, sym.less(outputs, size) == 1)


def _stretches(b: Builder, op: Operation) -> dict[int, _Stretch]:
    """Of the axes that may change."""
    x = op[0]
    axes = normal_axes(op.attribute("axes") or range(x.rank), x.rank)
    scales, sizes = (op.optional(1), None) if op.opset < 11 else (op.optional(2), op.optional(3))
    factors = b.numbers(scales, "scales") if scales else list(op.attribute("scales", ()))
    wanted = b.sizes(sizes) if sizes else []
    if sorted((len(factors), len(wanted))) != [0, len(axes)]:
        raise UnsupportedError("there is not one scale, or else one size, for each axis")
    if op.type == "Upsample" and min(factors, default=1) < 1:
        raise UnsupportedError("a scale is below 1")
    if factors:
        found = [_by_scale(b, x.shape[a], f) for a, f in zip(axes, factors, strict=True)]
    else:
        found = [_by_size(b, x.shape[a], n) for a, n in zip(axes, wanted, strict=True)]
    outputs = {axis: stretch.outputs for axis, stretch in zip(axes, found, strict=True)}
    shape = b.require_shape([outputs.get(axis, size) for axis, size in enumerate(x.shape)])
    # ORT copies the input if no size changes, whatever the scales are.
    changes = from_size(sym.either(*map(sym.unequal, shape, x.shape)), DType.BOOL)
    return {
        axis: replace(
            stretch, outputs=shape[axis], scale=compute("where", changes, stretch.scale, 1)
        )
        for axis, stretch in zip(axes, found, strict=True)
        if stretch.scale is not constant(_FLOAT, 1)
    }


def _coordinates(op: Operation, stretch: _Stretch) -> Tensor:
    """Where each output lies in the input, rounded step by step as ORT rounds it."""
    mode = op.attribute("coordinate_transformation_mode", "half_pixel")
    index = Tensor((stretch.outputs,), cast(position((stretch.outputs,), 0).expr, _FLOAT))
    if mode == "asymmetric" or op.opset < 11:
        return index.map("div", stretch.scale)
    if mode == "align_corners":
        gaps = from_size(sym.maximum(stretch.outputs - 1, 1), _FLOAT)
        return index.map("mul", from_size(stretch.size - 1, _FLOAT)).map("div", gaps)
    if mode not in ("half_pixel", "pytorch_half_pixel"):
        raise UnsupportedError("this coordinate_transformation_mode is not supported")
    centre = index.map("add", 0.5).map("div", stretch.scale).map("sub", 0.5)
    if mode == "half_pixel":
        return centre
    return centre.map("mul", from_size(sym.less(1, stretch.outputs), _FLOAT))


def _nearest(op: Operation, stretch: _Stretch) -> Tensor:
    at, mode = _coordinates(op, stretch), op.attribute("nearest_mode", "round_prefer_floor")
    down, up = at.map("floor"), at.map("ceil")
    if op.opset < 11:
        goes_up = compute("less", stretch.scale, 1)
    elif mode in ("floor", "ceil"):
        goes_up = constant(DType.BOOL, mode == "ceil")
    elif mode in ("round_prefer_floor", "round_prefer_ceil"):
        past_half = at.map("sub", down.expr).map("sub", 0.5).expr
        goes_up = compute("less", _TIE if mode.endswith("floor") else -_TIE, past_half)
    else:
        raise UnsupportedError("nearest_mode has an unknown value")
    return Tensor(at.shape, compute("where", goes_up, up.expr, down.expr))


def _offsets(pixels: Tensor, x: Tensor, axis: int) -> Tensor:
    index = Tensor(pixels.shape, cast(pixels.expr, DType.INT64))
    return sliding.offsets(index.map("min", from_size(x.shape[axis] - 1)).map("max", 0), x, axis)


def _neighbours(
    b: Builder, op: Operation, x: Tensor, axis: int, stretch: _Stretch
) -> list[tuple[Tensor, Tensor]]:
    """The offsets and the weights of the pixels before and after each output."""
    at = _coordinates(op, stretch).map("min", from_size(stretch.size - 1, _FLOAT)).map("max", 0)
    before = at.map("floor")
    share = b.in_memory(at.map("sub", before.expr))
    rest = b.in_memory(Tensor(share.shape, compute("sub", 1, share.expr)))
    return [(_offsets(before, x, axis), rest), (_offsets(before.map("add", 1), x, axis), share)]


@operator("Resize", "Upsample", reads=Reads.MEMORY)
def lower_resize(b: Builder, op: Operation) -> Tensor:
    op.require_types(_FLOAT)
    mode = op.attribute("mode", "nearest")
    if mode not in ("nearest", "linear") or op.attribute("antialias", 0):
        raise UnsupportedError("only nearest and linear are supported, without antialias")
    if op.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise UnsupportedError("keep_aspect_ratio_policy is not supported")
    stretches = _stretches(b, op)
    if not stretches:
        return op[0]
    x = b.in_memory(op[0])
    # Sizes that were computed at run time almost always leave the batch and the channels alone.
    if mode == "linear" and x.rank == 4:
        stretches = _without_leading_axes(b, stretches)
    if mode == "linear" and (x.rank not in (2, 3, 4) or len(stretches) > 2):
        raise UnsupportedError("linear interpolation is supported along two axes")
    inner = x.innermost_axis()
    if inner is not None and inner not in stretches and sym.lowest(x.shape[inner]) < b.target.lanes:
        # Its pixels may be too short to fill a vector.
        x = b.dense(x)
        inner = x.innermost_axis()
    groups, per_element = [stretches], 3.0 if mode == "linear" else 0.5
    if inner in stretches:
        # Along the lanes, pixels are fetched one by one. So that is done when there are fewest.
        others = {axis: stretch for axis, stretch in stretches.items() if axis != inner}
        before = {axis: stretch for axis, stretch in others.items() if stretch.shrinks}
        after = {axis: stretch for axis, stretch in others.items() if not stretch.shrinks}
        groups = [before, {inner: stretches[inner]}, after]
        # Only interpolating along whole rows afterwards makes up for that.
        per_element = 1.0 if mode == "linear" and after else -1.0
    elif inner is not None and sym.lowest(x.shape[inner]) < b.target.lanes:
        # The vectors may be part empty, and the result will have to be transposed.
        per_element = -1.0
    for group in filter(None, groups):
        x = _resized(b, op, b.in_memory(x), group)
    b.gain += microseconds(sym.hint(x.count) * per_element)
    return x


def _resized(b: Builder, op: Operation, x: Tensor, stretches: dict[int, _Stretch]) -> Tensor:
    corner, shape = x, x.shape
    for axis, stretch in stretches.items():
        corner, shape = corner.sliced(axis, 0, 1), replaced(shape, axis, stretch.outputs)
    if op.attribute("mode", "nearest") == "nearest":
        tables = {a: _offsets(_nearest(op, s), x, a) for a, s in stretches.items()}
        return sliding.looked_up(b, corner, tables)

    total = None
    for pixel in itertools.product(*(_neighbours(b, op, x, a, s) for a, s in stretches.items())):
        chosen = dict(zip(stretches, pixel, strict=True))
        weight: Expr = constant(_FLOAT, 1)
        for axis, (_, share) in chosen.items():
            weight = compute("mul", sliding.along(share, axis, shape).expr, weight)
        term = sliding.looked_up(b, corner, {axis: table for axis, (table, _) in chosen.items()})
        total = term.map("mul", weight) if total is None else term.map("fma", weight, total.expr)
    assert total is not None
    return total


def _without_leading_axes(b: Builder, stretches: dict[int, _Stretch]) -> dict[int, _Stretch]:
    """ORT interpolates along the last two axes of four, or the middle two, and fails otherwise."""
    if 0 in stretches:
        b.require_equal(stretches[0].size, stretches[0].outputs, "the batch sizes")
    return {axis: stretch for axis, stretch in stretches.items() if axis > 0}


def _blocks(op: Operation) -> int:
    size = op.attribute("blocksize", 0)
    if op[0].rank != 4 or size < 1:
        raise UnsupportedError("the input is no image, or blocksize is not positive")
    return int(size)


def _divided(b: Builder, size: Size, parts: int) -> Size:
    part = sym.floordiv(size, parts)
    b.require(sym.equal(part * parts, size), "{} does not divide by {}", size, parts, argument=True)
    return part


@operator("DepthToSpace", reads=Reads.MEMORY)
def lower_depth_to_space(b: Builder, op: Operation) -> Tensor:
    x, side = op[0], _blocks(op)
    batch, depth, height, width = x.shape
    channels = _divided(b, depth, side * side)
    # How many of the input's channels lie between two of the result's, and two pixels of a block.
    channel, pixel = (1, channels) if op.attribute("mode", "DCR") == "DCR" else (side * side, 1)

    def strides(old: tuple[Size, ...]) -> tuple[Size, ...]:
        return old[0], old[1] * channel, old[2], old[1] * pixel * side, old[3], old[1] * pixel

    spread = x.restrided((batch, channels, height, side, width, side), strides)
    result = empty(x.dtype, (batch, channels, height * side, width * side), x.memory_order())
    b.store(result.regrouped(spread.shape), spread)
    return result


@operator("SpaceToDepth", reads=Reads.MEMORY)
def lower_space_to_depth(b: Builder, op: Operation) -> Tensor:
    x, side = op[0], _blocks(op)
    (batch, channels), (height, width) = x.shape[:2], (_divided(b, n, side) for n in x.shape[2:])

    def strides(old: tuple[Size, ...]) -> tuple[Size, ...]:
        return old[0], old[2], old[3], old[1], old[2] * side, old[3] * side

    spread = x.restrided((batch, side, side, channels, height, width), strides)
    if op.attribute("mode", "DCR") != "DCR":
        spread = spread.permuted([0, 3, 1, 2, 4, 5])
    b.gain -= microseconds(sym.hint(x.count) * (x.innermost_axis() != 1))
    result = empty(x.dtype, (batch, side * side * channels, height, width), x.memory_order())
    b.store(result.regrouped(spread.shape), spread)
    return result
