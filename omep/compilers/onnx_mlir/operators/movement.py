"""Operators that make, move or relabel elements."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from omep.compilers.onnx_mlir.guard import at_most, from_c, step_count
from omep.compilers.onnx_mlir.program import StagedValue
from omep.compilers.onnx_mlir.site import ANY, INDICES, NUMBERS, Site, refuse_if, takes
from omep.graph import symbolic as sym
from omep.graph.model import DType
from omep.graph.symbolic import Size


def _moved(site: Site, shape: Sequence[Size], move: Callable[..., Any] = np.asarray) -> StagedValue:
    result = site.output(shape)
    result.bounds = site[0].bounds
    return site.follow(result, move, site[0])


def _natural(site: Site, size: Size, what: str) -> Size:
    site.guard.require(at_most(0, size), f"{what} is negative")
    return sym.maximum(size, 0)


@takes("Shape", ANY)
def shape_of(site: Site) -> StagedValue:
    x = site[0]
    if site.attributes:
        return site.dimensions(x, range(x.rank)[site.get("start", 0) : site.get("end")])
    result = site.output([x.rank], DType.INT64)
    site.program.track(result, np.array(x.shape, object))
    return result


@takes("Size", ANY)
def size_of(site: Site) -> StagedValue:
    result = site.output([], DType.INT64)
    site.program.track(result, np.array(sym.product(site[0].shape), object))
    return result


@takes("Reshape", ANY, limits="the target has a fixed length")
def reshape(site: Site) -> StagedValue:
    guard, x, targets = site.guard, site[0], site.sizes(1, "shape")
    zero_copies = not site.attributes.pop("allowzero", 0)
    problem = "the input cannot be reshaped to the requested shape"
    sizes: list[Size] = []
    is_open = [sym.equal(target, -1) for target in targets]
    for axis, target in enumerate(targets):
        guard.require(at_most(-1, target), problem)
        is_zero = sym.equal(target, 0)
        if axis >= x.rank:
            (guard.require if zero_copies else guard.limit)(1 - is_zero, "reshape to 0")
        elif zero_copies and (target == 0 or not guard.is_natural(target)):
            target = sym.select(is_zero, x.shape[axis], target)
        else:
            # Taking a size as it stands keeps it equal to its source for the later nodes.
            agrees = sym.either(1 - is_zero, sym.equal(x.shape[axis], 0))
            (guard.require if zero_copies else guard.limit)(agrees, "reshape to 0")
        sizes.append(sym.maximum(sym.select(is_open[axis], 1, target), 0))
    guard.require_room(sizes, 1)
    open_count: Size = sum(is_open)
    guard.require(at_most(open_count, 1), problem)
    count, closed = sym.product(x.shape), sym.product(sizes)
    guard.require(sym.either(sym.equal(open_count, 0), sym.less(0, closed)), problem)
    if site[1].constant is None:
        # It works out what -1 stands for, needed or not, which divides by zero.
        guard.limit(sym.less(0, closed), "reshape an empty tensor to a computed shape")
    rest = sym.truncdiv(count, closed) if open_count != 0 else 1
    shape = [sym.select(flag, rest, size) for flag, size in zip(is_open, sizes, strict=True)]
    guard.require_equal(count, sym.product(shape), problem)
    if len(shape) == x.rank and all(map(guard.same, shape, x.shape)):
        return x
    return _moved(site, shape)


@takes("Flatten", ANY)
def flatten(site: Site) -> StagedValue:
    x, axis = site[0], site.get("axis", 1)
    axis = site.attributes["axis"] = axis if axis == x.rank else site.axis(axis)
    return _moved(site, [sym.product(x.shape[:axis]), sym.product(x.shape[axis:])])


@takes("Squeeze", ANY, limits="constant axes")
def squeeze(site: Site) -> StagedValue:
    x = site[0]
    if site.optional(1) is None or site[1].shape == (0,):
        sizes = [site.static(size, "shape, if no axes are given,") for size in x.shape]
        site[1] = site.literal([axis for axis, size in enumerate(sizes) if size == 1])
    axes = site.axes(1)
    for axis in axes:
        site.guard.require_equal(x.shape[axis], 1, "a squeezed size is not 1")
    return _moved(site, [size for i, size in enumerate(x.shape) if i not in axes]) if axes else x


@takes("Unsqueeze", ANY, limits="constant axes")
def unsqueeze(site: Site) -> StagedValue:
    shape = list(site[0].shape)
    for axis in sorted(site.axes(1, len(shape) + site.array(1, "axes").size)):
        shape.insert(axis, 1)
    return _moved(site, shape)


@takes("Transpose", ANY)
def transpose(site: Site) -> StagedValue:
    x = site[0]
    order = tuple(site.get("perm") or reversed(range(x.rank)))
    refuse_if(sorted(order) != list(range(x.rank)), "perm is no permutation")
    if list(order) == sorted(order):
        return x
    site.attributes["perm"] = order
    return _moved(site, [x.shape[axis] for axis in order], lambda a: a.transpose(order))


@takes("Concat", ANY)
def concatenate(site: Site) -> StagedValue:
    guard, axis = site.guard, site.own_axis(0)
    site.inputs = [x for x in site.present if x.shape[axis : axis + 1] != (0,)] or site.inputs[:1]
    if len(site.inputs) == 1:
        return site[0]
    shape = list(site[0].shape)
    for x in site.present[1:]:
        refuse_if(x.rank != len(shape), "the inputs differ in rank")
        for i, size in enumerate(x.shape):
            if i == axis:
                shape[i] = shape[i] + size
            else:
                shape[i] = guard.require_equal(shape[i], size, "the inputs differ in shape")
    if not isinstance(guard.resolve(shape[axis]), int):
        # An empty input of a dynamic size hides by how much the result is longer: see Add.
        empty = [*shape[:axis], from_c("0"), *shape[axis + 1 :]]
        site.inputs.append(site.program.blank(site[0].dtype, empty))
    parts, program = site.present, site.program
    for position, x in enumerate(parts):
        # onnx-mlir crashes on a shape that has a part straight from an input.
        is_input = x.constant is None and x.stage != program.stage
        if is_input and x.dtype in INDICES and program.is_trackable(x):
            site[position] = site.hidden(x)
    return site.follow(site.output(shape), lambda *a: np.concatenate(a, axis), *parts)


@takes("Split", ANY)
def split(site: Site) -> list[StagedValue | None]:
    """As slices, because onnx-mlir's Split needs constant lengths that divide evenly."""
    guard, x, axis, count = site.guard, site[0], site.own_axis(0), len(site.wanted)
    whole, problem = x.shape[axis], "the parts do not add up to the input"
    if site.optional(1) is not None:
        lengths = [_natural(site, size, "a length") for size in site.sizes(1, "split")]
        refuse_if(len(lengths) != count, problem)
        guard.require_equal(whole, sum(lengths), problem)
        parts = [site.emit("Gather", site[1], site.literal([i])) for i in range(count)]
    else:
        rounded_up = site.emit("Add", site.dimensions(x, [axis]), site.literal([count - 1]))
        parts = [site.emit("Div", rounded_up, site.literal([count]))] * count
        length = site.program.elements(parts[0])[0]
        if site.get("num_outputs"):
            guard.require(at_most(length * (count - 1), whole), problem)
        else:
            guard.require(sym.equal(length * count, whole), problem)
    ends = list(itertools.accumulate(parts, lambda a, b: site.emit("Add", a, b)))
    return [
        site.emit("Slice", x, start, end, site.literal([axis]))
        for start, end in zip([site.literal([0]), *ends], ends, strict=False)
    ]


def _clamped(index: Size, low: int, high: Size) -> Size:
    # The largest int64 is how exporters say "to the end".
    return high if index == 2**63 - 1 else sym.minimum(sym.maximum(index, low), high)


@takes("Slice", ANY, limits="constant axes and steps")
def take_slice(site: Site) -> StagedValue:
    guard, x = site.guard, site[0]
    starts, ends = site.sizes(1, "starts"), site.sizes(2, "ends")
    if site.optional(3) is None:
        site[3] = site.literal(range(len(starts)))
    axes = site.axes(3)
    steps = site.array(4, "steps").ravel().tolist() if site.optional(4) else [1] * len(axes)
    refuse_if(not all(steps), "a step is 0")
    refuse_if({len(starts), len(ends), len(steps)} != {len(axes)}, "the lengths differ")
    site[1], site[2] = (site.emit("Cast", site[i], to=DType.INT64.value) for i in (1, 2))
    site[4] = site.literal(steps)
    shape = list(x.shape)
    picks: list[Any] = [slice(None)] * x.rank
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = guard.resolve(x.shape[axis])
        first, last = (sym.select(sym.less(i, 0), i + size, i) for i in (start, end))
        if step > 0:
            first, last = (_clamped(i, 0, size) for i in (first, last))
            shape[axis] = step_count(last - first, step)
        else:
            refuse_if(end in (2**31 - 1, 2**63 - 1), "ORT and onnx-mlir read that end differently")
            first, last = _clamped(first, 0, size - 1), _clamped(last, -1, size - 1)
            shape[axis] = step_count(first - last, min(-step, 2**62))
        if isinstance(first, int) and isinstance(last, int):
            picks[axis] = slice(first, last if last >= 0 else None, step)
        else:
            picks[axis] = None
    if None not in picks:
        return _moved(site, shape, lambda a: a[tuple(picks)])
    result = site.output(shape)
    result.bounds = x.bounds
    return result


@takes("Expand", ANY, limits="the target has a fixed length")
def expand(site: Site) -> StagedValue:
    targets = [_natural(site, size, "a size") for size in site.sizes(1, "shape")]
    shape = site.broadcast([site[0].shape, targets])
    for size, full in zip(reversed(site[0].shape), reversed(shape), strict=False):
        if not isinstance(site.guard.resolve(size), int) and site.guard.same(size, full):
            site.guard.limit(sym.less(0, size), "expand an empty tensor")
    if missing := len(shape) - len(targets):
        # onnx-mlir's analysis of sizes lines a shorter target up with the first axes.
        site[1] = site.emit("Concat", site.literal([1] * missing), site[1], axis=0)
    return _moved(
        site, shape, lambda a: np.broadcast_to(a, [site.static(n, "size") for n in shape])
    )


@takes("Tile", ANY, limits="the repeats have a fixed length")
def tile(site: Site) -> StagedValue:
    repeats = [_natural(site, size, "a repeat") for size in site.sizes(1, "repeats")]
    refuse_if(len(repeats) != site[0].rank, "the repeats do not match the rank")
    site.guard.require_room([*site[0].shape, *repeats], 1)
    return site.output([size * n for size, n in zip(site[0].shape, repeats, strict=True)])


@takes("ConstantOfShape", frozenset({DType.INT64}), limits="the shape has a fixed length")
def constant_of_shape(site: Site) -> StagedValue:
    filler = site.get("value", np.zeros(1, np.float32))
    refuse_if(DType.of(filler) not in ANY, f"onnx-mlir has no {DType.of(filler).label} here")
    return site.emit("Expand", site.program.constant(filler.reshape(())), site[0])


@takes("Range", INDICES, limits="a constant step")
def arange(site: Site) -> StagedValue:
    guard, step = site.guard, int(site.array(2, "step").item())
    refuse_if(step == 0, "the step is 0")
    start, end = site.sizes(0, "start")[0], site.sizes(1, "limit")[0]
    distance = end - start if step > 0 else start - end
    guard.limit(at_most(0, distance), "make a range that ends before its start")
    site.inputs = [site.emit("Reshape", value, site.literal([])) for value in site.present]
    return site.output([step_count(distance, abs(step))])


@takes("BlackmanWindow HammingWindow HannWindow", INDICES, limits="float32 results")
def window_function(site: Site) -> StagedValue:
    site.only("output_datatype", DType.FLOAT32.value)
    length = _natural(site, site.sizes(0, "size")[0], "the size")
    site.guard.limit(sym.less(length, 2**31), "make so long a window")
    site[0] = site.emit("Cast", site[0], to=DType.INT32.value)
    return site.output([length], DType.FLOAT32)


def _cropped(site: Site, x: StagedValue) -> StagedValue:
    """Without what the negative pads take off, which onnx-mlir would write out of bounds."""
    emit = site.emit
    cuts = emit("Min", site[1], site.literal(0))
    before, after = (
        emit("Gather", cuts, site.literal(range(first, first + x.rank))) for first in (0, x.rank)
    )
    starts, ends = emit("Neg", before), emit("Add", emit("Shape", x), after)
    for start, end in zip(*map(site.program.elements, (starts, ends)), strict=True):
        site.guard.require(at_most(start, end), "the pads take off more than there is")
    return emit("Slice", x, starts, ends)


@takes("Pad", NUMBERS, limits="no wrapping")
def pad(site: Site) -> StagedValue:
    site.only("mode", "constant", "reflect", "edge")
    guard, x = site.guard, site[0]
    if site.optional(3) is not None:
        axes, count = site.axes(3), len(site.sizes(1, "pads")) // 2
        places = [axes.index(i) if i in axes else None for i in range(x.rank)]
        picks = [-1 if i is None else i + half for half in (0, count) for i in places]
        with_zero = site.emit("Concat", site[1], site.literal([0]), axis=0)
        site[1], site[3] = site.emit("Gather", with_zero, site.literal(picks)), None
    if (filler := site.optional(2)) is not None:
        site[2] = site.emit("Reshape", filler, site.literal([]))
    pads = site.sizes(1, "pads")
    refuse_if(len(pads) != 2 * x.rank, "the pads do not match the rank")
    if not all(map(guard.is_natural, pads)):
        growth = site.emit("Max", site[1], site.literal(0))
        if site.get("mode", "constant") == "constant":
            return _cropped(site, site.emit("Pad", x, growth, site.optional(2)))
        x = site[0] = _cropped(site, x)
        site[1] = growth
        pads = site.sizes(1, "pads")
    shape = list(x.shape)
    for position, amount in enumerate(pads):
        axis = position % x.rank
        if site.get("mode", "constant") != "constant":
            reach = amount if site.get("mode") == "reflect" else 0
            fits = sym.either(sym.equal(amount, 0), sym.less(reach, x.shape[axis]))
            guard.require(fits, "the input is too small for the pads")
        shape[axis] = shape[axis] + amount
    return site.output([_natural(site, size, "a size") for size in shape])


@takes("Trilu", ANY)
def trilu(site: Site) -> StagedValue:
    refuse_if(site[0].rank < 2, "the input is no matrix")
    if (offset := site.optional(1)) is not None:
        site[1] = site.emit("Reshape", offset, site.literal([]))
    return site.output(site[0].shape)


@takes("DepthToSpace SpaceToDepth", ANY)
def move_blocks(site: Site) -> StagedValue:
    """Spelled out, because onnx-mlir's own goes out of bounds with dynamic shapes."""
    x, emit, side = site[0], site.emit, site.get("blocksize")
    refuse_if(x.rank != 4 or side < 1, "the input is no image")
    n, c, h, w = (site.dimensions(x, [axis]) for axis in range(4))
    block, area = site.literal([side]), site.literal([side * side])
    if site.op_type == "SpaceToDepth":
        h, w = emit("Div", h, block), emit("Div", w, block)
        parts, order = [n, c, h, block, w, block], (0, 3, 5, 1, 2, 4)
        whole = [n, emit("Mul", c, area), h, w]
    else:
        c = emit("Div", c, area)
        parts, order = [n, block, block, c, h, w], (0, 3, 4, 1, 5, 2)
        if site.get("mode") == "CRD":
            parts, order = [n, c, block, block, h, w], (0, 1, 4, 2, 5, 3)
        whole = [n, c, emit("Mul", h, block), emit("Mul", w, block)]
    blocks = emit("Reshape", x, emit("Concat", *parts, axis=0), allowzero=1)
    moved = emit("Transpose", blocks, perm=order)
    return emit("Reshape", moved, emit("Concat", *whole, axis=0), allowzero=1)
