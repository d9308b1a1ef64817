"""Operators whose addresses or sizes come from data."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from omep.compilers.onnx_mlir.guard import at_most
from omep.compilers.onnx_mlir.program import StagedValue
from omep.compilers.onnx_mlir.site import (
    ANY,
    BOOL,
    FLOAT32,
    FLOATS,
    INDICES,
    SIGNED,
    WIDE,
    Site,
    refuse_if,
    takes,
)
from omep.graph import symbolic as sym
from omep.graph.model import DType
from omep.graph.symbolic import Size


def _require_indices(site: Site, sizes: Sequence[Size]) -> None:
    site.require_within(1, [(-size, size) for size in sizes])


def _count_from_front(site: Site, axes: Sequence[int]) -> None:
    """For the operators in which onnx-mlir forgets that indices may be negative."""
    indices = site[1]
    if indices.bounds is None or indices.bounds[0] < 0:
        wrapped = site.emit("Add", indices, site.dimensions(site[0], axes))
        site[1] = site.emit("Where", site.emit("Less", indices, site.literal(0)), wrapped, indices)


@takes("Gather", ANY)
def gather(site: Site) -> StagedValue:
    data, indices, axis = site[0], site[1], site.own_axis(0)
    _require_indices(site, [data.shape[axis]])
    result = site.output([*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]])
    result.bounds = data.bounds
    if indices.constant is None:
        return result
    picks = indices.constant
    return site.follow(result, lambda elements: np.take(elements, picks, axis), data)


def _require_elements(site: Site) -> None:
    data, indices, axis = site[0], site[1], site.own_axis(0)
    refuse_if(data.rank != indices.rank, "the data and the indices differ in rank")
    for i, (size, reach) in enumerate(zip(data.shape, indices.shape, strict=True)):
        if i != axis:
            site.guard.require(at_most(reach, size), "the indices outgrow the data")
    _require_indices(site, [data.shape[axis]])


@takes("GatherElements", ANY)
def gather_elements(site: Site) -> StagedValue:
    _require_elements(site)
    return site.output(site[1].shape)


@takes("ScatterElements", ANY, limits="no reduction")
def scatter_elements(site: Site) -> StagedValue:
    site.only("reduction", "none")
    site.require_shape(2, site[1].shape, "tensor of updates")
    _require_elements(site)
    return site.output(site[0].shape)


def _picked_shape(site: Site, batch_rank: int) -> list[Size]:
    data, indices = site[0], site[1]
    refuse_if(indices.rank <= batch_rank, "the indices have too few axes")
    end = batch_rank + site.static(indices.shape[-1], "length of an index")
    refuse_if(not batch_rank < end <= data.rank, "an index has the wrong length")
    for size, other in zip(data.shape[:batch_rank], indices.shape, strict=False):
        site.guard.require_equal(size, other, "the batch sizes differ")
    _require_indices(site, data.shape[batch_rank:end])
    _count_from_front(site, range(batch_rank, end))
    return [*indices.shape[:-1], *data.shape[end:]]


@takes("GatherND", ANY, limits="an index has a fixed length")
def gather_nd(site: Site) -> StagedValue:
    return site.output(_picked_shape(site, site.get("batch_dims", 0)))


@takes("ScatterND", ANY, limits="no reduction; an index has a fixed length")
def scatter_nd(site: Site) -> StagedValue:
    site.only("reduction", "none")
    site.require_shape(2, _picked_shape(site, 0), "tensor of updates")
    length = site.static(site[1].shape[-1], "length of an index")
    if site[1].rank - 1 != length:
        # onnx-mlir mistakes the number of leading axes of the indices for that length.
        leading = [1] * (length - 1) + [-1]
        trailing = site.dimensions(site[0], range(length, site[0].rank))
        shape = site.emit("Concat", site.literal(leading), trailing, axis=0)
        site[1] = site.emit("Reshape", site[1], site.literal([*leading, length]))
        site[2] = site.emit("Reshape", site[2], shape, allowzero=1)
    return site.output(site[0].shape)


@takes("OneHot", INDICES, since=11, limits="a constant depth")
def one_hot(site: Site) -> StagedValue:
    depth = int(site.array(1, "depth").item())
    refuse_if(depth < 1, "the depth is not positive")
    site[1] = site.literal(depth)
    site.require_shape(2, [2], "pair of values")
    shape = list(site[0].shape)
    shape.insert(site.own_axis(-1, len(shape) + 1), depth)
    return site.output(shape, site[2].dtype)


@takes("ReverseSequence", ANY)
def reverse_sequence(site: Site) -> StagedValue:
    x = site[0]
    time, batch = site.axis(site.get("time_axis", 0)), site.axis(site.get("batch_axis", 1))
    site.require_shape(1, [x.shape[batch]], "list of lengths")
    site.require_within(1, [(0, x.shape[time] + 1)])
    return site.output(x.shape)


@takes("TopK", WIDE)
def top_k(site: Site) -> list[StagedValue | None]:
    site.only("sorted", 1)
    refuse_if(site[0].rank > 6, "onnx-mlir sorts tensors of at most 6 axes")
    guard, axis, shape = site.guard, site.own_axis(-1), list(site[0].shape)
    site.require_shape(1, [1], "k")
    k = site.sizes(1, "k")[0]
    guard.require(at_most(0, k) * at_most(k, shape[axis]), "k does not fit")
    shape[axis] = sym.maximum(k, 0)
    return site.outputs((site[0].dtype, shape), (DType.INT64, shape))


@takes("NonZero", FLOATS | SIGNED | BOOL)
def non_zero(site: Site) -> StagedValue:
    refuse_if(site[0].rank == 0, "the input is a scalar")
    return site.output([site[0].rank, None], DType.INT64)


@takes("Compress", ANY)
def compress(site: Site) -> StagedValue:
    refuse_if(site[1].rank != 1, "the condition is no vector")
    shape: list[Size | None] = [None]
    if "axis" in site.attributes:
        shape = list(site[0].shape)
        shape[site.own_axis(0)] = None
    return site.output(shape)


@takes("Unique", FLOAT32 | {DType.INT64}, limits="no axis")
def unique(site: Site) -> list[StagedValue | None]:
    site.only("axis", None)
    site[0] = site.emit("Reshape", site[0], site.literal([-1]))
    # onnx-mlir writes to the outputs that are left out, too.
    site.wanted = (True,) * 4
    counted: tuple[DType, list[Size | None]] = (DType.INT64, [None])
    return site.outputs((site[0].dtype, [None]), counted, (DType.INT64, site[0].shape), counted)


@takes("NonMaxSuppression", FLOAT32, limits="a constant count and overlap threshold")
def non_max_suppression(site: Site) -> StagedValue:
    boxes, scores = site[0], site[1]
    refuse_if(scores.rank != 3, "the scores' rank is not 3")
    site.require_shape(0, [scores.shape[0], scores.shape[2], 4], "tensor of boxes")
    most = site.array(2, "number of boxes to keep").item()
    site[2] = site.literal([min(max(most, 0), 2**31 - 1)])
    overlap = np.float32(site.array(3, "overlap threshold").item() if site.optional(3) else 0)
    refuse_if(not 0 <= overlap <= 1, "the overlap threshold is not between 0 and 1")
    # onnx-mlir drops a box that overlaps by just the threshold, which ORT keeps.
    site[3] = site.literal([np.nextafter(overlap, np.float32(2))], DType.FLOAT32)
    if (least_score := site.optional(4)) is not None:
        site[4] = site.emit("Reshape", least_score, site.literal([1]))
    site.guard.limit(sym.less(0, boxes.shape[1]), "suppress among no boxes")
    return site.output([None, 3], DType.INT64)
