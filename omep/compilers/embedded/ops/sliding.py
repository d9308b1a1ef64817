"""What convolutions and pools share: their attributes, and the channels-last layout."""

from __future__ import annotations

from collections.abc import Sequence

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import constant
from omep.compilers.embedded.ir.tensor import Tensor, empty
from omep.compilers.embedded.ir.windows import Slide
from omep.compilers.embedded.ops.registry import Operation
from omep.graph import symbolic as sym
from omep.graph.model import DType
from omep.graph.symbolic import Size

#: Keeps the kernels' index arithmetic far from overflow.
_LARGEST_ATTRIBUTE = 2**20


def spatial_rank(op: Operation) -> int:
    op.require_types(DType.FLOAT32)
    if op[0].rank not in (3, 4):
        raise UnsupportedError("only one or two spatial axes are supported")
    return op[0].rank - 2


def per_axis(op: Operation, name: str, count: int, least: int) -> list[int]:
    """A list attribute, whose default is its least value."""
    values = list(op.attribute(name) or [least] * count)
    if len(values) != count or not all(least <= v <= _LARGEST_ATTRIBUTE for v in values):
        raise UnsupportedError(f"{name} {values} are out of range, or do not fit the rank")
    return values


def auto_pad(op: Operation) -> str:
    mode = str(op.attribute("auto_pad") or "NOTSET")
    if mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise UnsupportedError("auto_pad has an unknown value")
    if mode != "NOTSET" and any(op.attribute("pads", ())):
        raise UnsupportedError("both auto_pad and pads are given")
    return mode


def paddings(op: Operation, kernel: Sequence[int]) -> list[tuple[Size, Size]]:
    """Before and after each spatial axis."""
    rank, mode = len(kernel), auto_pad(op)
    if not mode.startswith("SAME"):
        pads = per_axis(op, "pads", 2 * rank, 0)
        return list(zip(pads[:rank], pads[rank:], strict=True))
    strides = per_axis(op, "strides", rank, 1)
    if set(per_axis(op, "dilations", rank, 1)) != {1}:
        raise UnsupportedError("auto_pad does not go with dilations")
    if any(stride > taps + 1 for stride, taps in zip(strides, kernel, strict=True)):
        raise UnsupportedError("auto_pad would crop the input")
    result = []
    for size, taps, stride in zip(op[0].shape[2:], kernel, strides, strict=True):
        total = (sym.ceildiv(size, stride) - 1) * stride + taps - size
        before = sym.truncdiv(total + (mode == "SAME_LOWER"), 2)
        result.append((before, total - before))
    return result


def as_images(x: Tensor) -> Tensor:
    """From ONNX's order of axes to (images, height, width, channels)."""
    return x.arranged([0, 2, 3, 1] if x.rank == 4 else [0, None, 2, 1])


def from_images(images: Tensor, rank: int) -> Tensor:
    return images.arranged([0, 3, 1, 2] if rank == 2 else [0, 3, 2])


def both_slides(slides: Sequence[Slide]) -> tuple[Slide, Slide]:
    return slides[0] if len(slides) == 2 else Slide(1), slides[-1]


def channels_last(b: Builder, images: Tensor) -> Tensor:
    """A view that is contiguous along the channels."""
    return images if images.has_unit_stride(3) else b.dense(images)


def zero_padded(b: Builder, x: Tensor, widths: Sequence[tuple[Size, Size]]) -> Tensor:
    """A dense copy, with so many zeros before and after each axis."""
    shape = [size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)]
    result = inside = empty(x.dtype, shape)
    for axis, (size, (before, after)) in enumerate(zip(x.shape, widths, strict=True)):
        for start, count in ((0, before), (before + size, after)):
            if count != 0:
                border = inside.sliced(axis, start, count)
                b.store(border, Tensor(border.shape, constant(x.dtype, 0)))
        inside = inside.sliced(axis, before, size)
    b.store(inside, x)
    return result
