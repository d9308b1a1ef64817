"""Operators that slide a window over an image, or resample it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from omep.compilers.onnx_mlir.guard import at_most, from_c, step_count
from omep.compilers.onnx_mlir.program import StagedValue
from omep.compilers.onnx_mlir.site import FLOAT32, FLOATS, Site, refuse_if, takes
from omep.graph import symbolic as sym
from omep.graph.model import DType
from omep.graph.symbolic import Size


def _geometry(site: Site, kernel: Sequence[int]) -> list[tuple[Size, int, int, int]]:
    """The input's size, the window's reach, the stride and the padding, for each axis."""
    rank = len(kernel)
    refuse_if(rank < 1 or site[0].rank != rank + 2, "the input and the kernel differ in rank")
    site.guard.limit(sym.less(0, sym.product(site[0].shape)), "slide over nothing")
    strides, dilations = (site.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = site.get("pads") or [0] * 2 * rank
    if site.get("auto_pad", "NOTSET") != "NOTSET":
        site.attributes.pop("pads", None)
        pads = [0] * 2 * rank
    lengths = (len(strides), len(dilations), len(pads))
    is_sound = min(*kernel, *strides, *dilations) > 0 and min(pads) >= 0
    refuse_if(lengths != (rank, rank, 2 * rank) or not is_sound, "the window is malformed")
    return [
        (size, (kernel[i] - 1) * dilations[i] + 1, strides[i], pads[i] + pads[i + rank])
        for i, size in enumerate(site[0].shape[2:])
    ]


def _slid(site: Site, kernel: Sequence[int]) -> list[Size]:
    guard, sizes = site.guard, []
    for size, reach, stride, padding in _geometry(site, kernel):
        if site.get("auto_pad", "").startswith("SAME"):
            sizes.append(step_count(size, stride))
            continue
        room = size + padding - reach + 1
        guard.require_argument(sym.less(0, room), "the input is smaller than the window")
        sizes.append(step_count(room + (stride - 1) * site.get("ceil_mode", 0), stride))
    return sizes


def _kernel(site: Site) -> list[int]:
    refuse_if(site[1].rank < 3, "the weights have too few axes")
    sizes = [site.static(size, "shape of the weights") for size in site[1].shape]
    refuse_if(list(site.get("kernel_shape", sizes[2:])) != sizes[2:], "the kernel's shapes differ")
    refuse_if(site.get("group", 1) < 1 or sizes[0] % site.get("group", 1), "the groups do not fit")
    return sizes


@takes("Conv", FLOATS, limits="weights of a fixed shape")
def conv(site: Site) -> StagedValue:
    filters, channels, *kernel = _kernel(site)
    plane, x = _slid(site, kernel), site[0]
    site.guard.require_equal(x.shape[1], channels * site.get("group", 1), "the channels differ")
    site.require_shape(2, [filters], "bias")
    return site.output([x.shape[0], filters, *plane])


@takes("ConvTranspose", FLOAT32, limits="constant weights; explicit pads; no output_shape")
def conv_transpose(site: Site) -> StagedValue:
    site.only("auto_pad", "NOTSET")
    site.only("output_shape", None)
    site.array(1, "weights")
    guard, x = site.guard, site[0]
    channels, filters, *kernel = _kernel(site)
    filters *= site.get("group", 1)
    extras = site.get("output_padding") or [0] * len(kernel)
    refuse_if(len(extras) != len(kernel), "the window is malformed")
    plane = []
    for (size, reach, stride, padding), extra in zip(_geometry(site, kernel), extras, strict=True):
        grown = size * stride + reach - stride - padding + extra
        guard.require(sym.less(0, size) * sym.less(0, grown), "the result is empty")
        plane.append(sym.maximum(grown, 0))
    guard.require_equal(x.shape[1], channels, "the channels differ")
    site.require_shape(2, [filters], "bias")
    return site.output([x.shape[0], filters, *plane])


@takes("MaxPool AveragePool", FLOATS, limits="no indices; no dilations; no ceil_mode with pads")
def pool(site: Site) -> StagedValue:
    refuse_if(set(site.get("dilations", ())) - {1}, "onnx-mlir gets dilated pooling wrong")
    site.attributes.pop("storage_order", None)
    kernel = site.get("kernel_shape", ())
    plane = _slid(site, kernel)
    if site.get("ceil_mode"):
        # Otherwise the last window may start beyond the input, and ORT then drops it.
        is_plain = all(
            not pad and stride <= reach for _, reach, stride, pad in _geometry(site, kernel)
        )
        is_plain &= site.get("auto_pad", "NOTSET") == "NOTSET" and not site.get("count_include_pad")
        refuse_if(not is_plain, "onnx-mlir supports ceil_mode only without pads or gaps")
    return site.output([*site[0].shape[:2], *plane])


@takes("GlobalAveragePool GlobalMaxPool", FLOATS)
def global_pool(site: Site) -> StagedValue:
    refuse_if(site[0].rank < 3, "the input has too few axes")
    reduction = "ReduceMean" if site.op_type == "GlobalAveragePool" else "ReduceMax"
    return site.emit(reduction, site[0], site.literal(range(2, site[0].rank)))


@takes("Resize", FLOAT32, limits="nearest: asymmetric with floor, or half_pixel by whole numbers")
def resize(site: Site) -> StagedValue:
    guard, x = site.guard, site[0]
    site.only("mode", "nearest")
    site.only("antialias", 0)
    site.only("axes", None)
    site.only("keep_aspect_ratio_policy", "stretch")
    mapping = site.get("coordinate_transformation_mode", "half_pixel")
    rounding = site.get("nearest_mode", "round_prefer_floor")
    refuse_if(
        (mapping, rounding) not in (("asymmetric", "floor"), ("half_pixel", "round_prefer_floor")),
        f"onnx-mlir does not support {mapping} with {rounding}",
    )
    site.attributes = {"coordinate_transformation_mode": mapping, "nearest_mode": rounding}
    shape: list[Size]
    if (sizes := site.optional(3)) is not None and sizes.shape != (0,):
        shape = site.sizes(3, "sizes")
        site.inputs = [x, None, None, sizes]
    else:
        scales = site.array(2, "scales").ravel()
        refuse_if(not np.all(np.isfinite(scales) & (scales > 0)), "a scale is not positive")
        shape = [_scaled(site, *pair) for pair in zip(x.shape, scales, strict=False)]
        site.inputs = [x, None, site[2]]
    refuse_if(len(shape) != x.rank or site.present[-1].shape != (x.rank,), "the ranks differ")
    if mapping == "half_pixel":
        # Otherwise a position may lie halfway between two pixels, which it rounds unreliably.
        is_whole = [
            guard.same(sym.truncdiv(after, before) * before, after)
            for before, after in zip(x.shape, shape, strict=True)
        ]
        is_exact = sizes in site.present or not (site.array(2, "scales") % 1).any()
        refuse_if(not (all(is_whole) and is_exact), "half_pixel needs whole-number scales")
    for before, after in zip(x.shape, shape, strict=True):
        guard.require(at_most(0, after), "a size is negative")
        guard.require(sym.either(sym.less(0, before), sym.equal(after, 0)), "no input")
    return site.output([sym.maximum(size, 0) for size in shape])


def _scaled(site: Site, size: Size, scale: np.float32) -> Size:
    size = site.guard.resolve(size)
    if isinstance(size, int):
        return int(np.float32(size) * scale)
    if scale == int(scale):
        return size * int(scale)
    expression = f"(int64_t)((float)({site.guard.text(size)}) * {float(scale).hex()}f)"
    return from_c(expression)


@takes("GridSample", FLOAT32, limits="2 or 3 axes of space; border padding")
def grid_sample(site: Site) -> StagedValue:
    # With zeros, onnx-mlir reads outside the image first, and masks afterwards.
    padding = site.get("padding_mode", "zeros")
    refuse_if(padding != "border", f"onnx-mlir does not support padding_mode={padding}")
    guard, x, grid = site.guard, site[0], site[1]
    refuse_if(x.rank not in (4, 5) or grid.dtype != DType.FLOAT32, "the input is no image")
    site.require_shape(1, [x.shape[0], *grid.shape[1:-1], x.rank - 2], "grid")
    refuse_if(grid.rank != x.rank, "the grid has the wrong shape")
    guard.limit(sym.less(0, sym.product(x.shape[2:])), "sample an empty image")
    return site.output([*x.shape[:2], *grid.shape[1:-1]])
