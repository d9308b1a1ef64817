"""Operators that work along axes."""

from __future__ import annotations

import numpy as np

from omep.compilers.onnx_mlir.program import StagedValue
from omep.compilers.onnx_mlir.site import FLOATS, WIDE, Site, refuse_if, takes
from omep.graph import symbolic as sym
from omep.graph.model import DType
from omep.graph.symbolic import Size


def _reduced(site: Site, axes: list[int]) -> list[Size]:
    kept = site.get("keepdims", 1)
    return [1 if i in axes else n for i, n in enumerate(site[0].shape) if kept or i not in axes]


@takes(
    "ReduceSum ReduceProd ReduceMax ReduceMin ReduceL1 ReduceSumSquare",
    WIDE,
    limits="constant axes",
)
@takes("ReduceMean ReduceL2 ReduceLogSum ReduceLogSumExp", FLOATS, limits="constant axes")
def reduce(site: Site) -> StagedValue:
    x, guard = site[0], site.guard
    if site.optional(1) is None or site[1].shape == (0,):
        site.only("noop_with_empty_axes", 0)
        site[1] = site.literal(range(x.rank))
    site.attributes.pop("noop_with_empty_axes", None)
    refuse_if(x.rank == 0, "the input is a scalar")
    axes = site.axes(1)
    if site.op_type == "ReduceMean":
        # Even with no rows, for its normalizations divide by their number.
        guard.limit(sym.less(0, sym.product(x.shape)), "take the mean of nothing")
    result = site.output(_reduced(site, axes))
    if site.op_type == "ReduceMean":
        result.mean_of = x
    if site.op_type == "ReduceProd" and x.rank == 1 and x.dtype == DType.INT64:
        return site.follow(result, lambda sizes: np.array(sym.product(sizes), object), x)
    return result


@takes("ArgMax ArgMin", WIDE, limits="no select_last_index")
def arg_extreme(site: Site) -> StagedValue:
    site.only("select_last_index", 0)
    axis = site.own_axis(0)
    site.guard.require(sym.less(0, site[0].shape[axis]), "the axis is empty")
    return site.output(_reduced(site, [axis]), DType.INT64)


@takes("Softmax LogSoftmax Hardmax", FLOATS)
def along_axis(site: Site) -> StagedValue:
    x, axis = site[0], site.own_axis(-1)
    if site.op_type == "LogSoftmax":
        # onnx-mlir takes the logarithm of Softmax, which underflows to minus infinity.
        axes = site.literal([axis])
        shifted = site.emit("Sub", x, site.emit("ReduceMax", x, axes))
        total = site.emit("ReduceSum", site.emit("Exp", shifted), axes)
        return site.emit("Sub", shifted, site.emit("Log", total))
    return site.output(x.shape)


@takes("CumSum", WIDE, limits="a constant axis")
def cumulative_sum(site: Site) -> StagedValue:
    site[1] = site.literal(site.axis(site.array(1, "axis").item()))
    return site.output(site[0].shape)
