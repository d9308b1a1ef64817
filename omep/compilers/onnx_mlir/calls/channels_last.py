"""Keeps images channels-last between calls, so that no convolution transposes its operands.

Such an image is still defined in ONNX's layout too, by a Transpose that is dropped if nothing
reads it.
"""

from __future__ import annotations

from omep.compilers.onnx_mlir.calls.patterns import ELEMENTWISE
from omep.compilers.onnx_mlir.opsets import convert
from omep.compilers.onnx_mlir.program import StagedValue
from omep.compilers.onnx_mlir.site import Site

#: What onnx-mlir can do in either layout.
ANY_LAYOUT = ELEMENTWISE | {"Concat", "GlobalAveragePool"}


def to_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def to_first(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))


def image_of(site: Site, channels_last: StagedValue) -> StagedValue:
    image = site.emit("Transpose", channels_last, perm=to_first(channels_last.rank))
    image.channels_last = channels_last
    return image


def convert_channels_last(site: Site, opset: int) -> StagedValue | None:
    """Give onnx-mlir the node in that layout, if it can take it so and an input has it."""
    rank = max((value.rank for value in site.present), default=0)
    is_wanted = any(value.channels_last and value.rank == rank for value in site.present)
    if not is_wanted or site.op_type not in ANY_LAYOUT:
        return None
    site.inputs = [value and _moved(site, value, rank) for value in site.inputs]
    if site.op_type == "GlobalAveragePool":
        return image_of(site, site.emit("ReduceMean", site[0], site.literal(range(1, rank - 1))))
    if site.op_type == "Concat":
        site.attributes["axis"] = to_first(rank)[site.own_axis(0)]
    (result,) = convert(site, opset)
    return result and image_of(site, result)


def _moved(site: Site, value: StagedValue, rank: int) -> StagedValue:
    if value.channels_last and value.rank == rank:
        return value.channels_last
    if all(size == 1 for size in value.shape) and value.rank < rank:
        return value
    added = range(rank - value.rank)
    if value.constant is not None:
        full = value.constant.reshape((1,) * len(added) + value.constant.shape)
        return site.program.constant(full.transpose(to_last(rank)))
    if added:
        value = site.emit("Unsqueeze", value, site.literal(added))
    return site.emit("Transpose", value, perm=to_last(rank))
