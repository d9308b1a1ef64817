"""Normalizations.

onnx-mlir takes a variance as mean(x²) - mean(x)², which cancels to nothing where the mean is large
beside the spread. So it is given inputs whose mean has been taken off already.
"""

from __future__ import annotations

from collections.abc import Iterable

from omep.compilers.onnx_mlir.program import StagedValue
from omep.compilers.onnx_mlir.site import FLOAT32, FLOATS, Site, refuse_if, takes


def _require_channels(site: Site, least_rank: int) -> None:
    x = site[0]
    refuse_if(x.rank < least_rank, "the input has too few axes")
    for position in range(1, len(site.inputs)):
        site.require_shape(position, [x.shape[1]], "vector for the channels")
    refuse_if(any(value.dtype != x.dtype for value in site.present), "the types differ")


def _centred(site: Site, axes: Iterable[int]) -> tuple[StagedValue, StagedValue]:
    """The input less its mean along the axes, and that mean."""
    mean = site.emit("ReduceMean", site[0], site.literal(list(axes)))
    return site.emit("Sub", site[0], mean), mean


@takes("BatchNormalization", FLOATS, limits="no training")
def batch_normalization(site: Site) -> StagedValue:
    site.only("training_mode", 0)
    site.attributes.pop("training_mode", None)
    _require_channels(site, 2)
    return site.output(site[0].shape)


@takes("LRN", FLOAT32)
def local_response_normalization(site: Site) -> StagedValue:
    _require_channels(site, 3)
    return site.output(site[0].shape)


@takes("InstanceNormalization", FLOAT32)
def instance_normalization(site: Site) -> StagedValue:
    _require_channels(site, 3)
    site[0], _ = _centred(site, range(2, site[0].rank))
    return site.output(site[0].shape)


@takes("GroupNormalization", FLOAT32, since=21, limits="a fixed number of channels")
def group_normalization(site: Site) -> StagedValue:
    """Spelled out, because onnx-mlir's own reads past the scale."""
    _require_channels(site, 3)
    x, groups, emit = site[0], site.get("num_groups"), site.emit
    channels = site.static(x.shape[1], "number of channels")
    refuse_if(groups < 1 or channels % groups, "the groups do not divide the channels")
    grouped = emit("Reshape", x, site.literal([0, groups, -1]))
    ones, zeros = (site.literal([number] * groups, x.dtype) for number in (1, 0))
    epsilon = site.get("epsilon", 1e-5)
    normalized = emit("InstanceNormalization", grouped, ones, zeros, epsilon=epsilon)
    column = site.literal([channels] + [1] * (x.rank - 2))
    scale, bias = (emit("Reshape", site[position], column) for position in (1, 2))
    return emit("Add", emit("Mul", emit("Reshape", normalized, emit("Shape", x)), scale), bias)


@takes("LayerNormalization", FLOAT32, limits="the scale and bias span the normalized axes")
def layer_normalization(site: Site) -> list[StagedValue | None]:
    site.only("stash_type", 1)
    x, axis = site[0], site.own_axis(-1)
    for size, own in zip(reversed(x.shape), reversed(site[1].shape), strict=False):
        is_broadcast = not site.guard.same(size, own) and site.guard.same(own, 1)
        refuse_if(is_broadcast, "the scale is broadcast")
    site.require_shape(1, x.shape[axis:], "scale")
    site.require_shape(2, x.shape[axis:], "bias")
    statistic = (x.dtype, [*x.shape[:axis], *[1] * (x.rank - axis)])
    site[0], mean = _centred(site, range(axis, x.rank))
    results = site.outputs((x.dtype, x.shape), statistic, statistic)
    if any(site.wanted[1:2]):
        results[1] = site.emit("Add", mean, results[1])
    return results


@takes("RMSNormalization", FLOAT32, since=23)
def rms_normalization(site: Site) -> StagedValue:
    """onnx-mlir recognises these nodes, and fuses them."""
    site.only("stash_type", 1)
    x, emit = site[0], site.emit
    refuse_if(site[1].dtype != x.dtype, "the types differ")
    mean = emit("ReduceMean", emit("Mul", x, x), site.literal(range(site.own_axis(-1), x.rank)))
    root = emit("Sqrt", emit("Add", mean, site.literal(site.get("epsilon", 1e-5), x.dtype)))
    return emit("Mul", emit("Div", x, root), site[1])


@takes("LpNormalization", FLOATS)
def lp_normalization(site: Site) -> StagedValue:
    """Spelled out, because onnx-mlir's own divides a vector of zeros by 0."""
    site.only("p", 2, 1)
    x, zero = site[0], site.literal(0, site[0].dtype)
    norm = site.emit(f"ReduceL{site.get('p', 2)}", x, site.literal([site.own_axis(-1)]))
    return site.emit("Where", site.emit("Equal", norm, zero), zero, site.emit("Div", x, norm))


@takes("MeanVarianceNormalization", FLOAT32, since=9)
def mean_variance_normalization(site: Site) -> StagedValue:
    axes = site.attributes["axes"] = tuple(site.axis(axis) for axis in site.get("axes", (0, 2, 3)))
    site[0], _ = _centred(site, axes)
    return site.output(site[0].shape)
