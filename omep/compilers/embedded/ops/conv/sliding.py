"""What operators on images share: their attributes, their padding and their order of axes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import compute, from_size
from omep.compilers.embedded.ir.expr import Load
from omep.compilers.embedded.ir.tensor import Tensor, empty, replaced
from omep.compilers.embedded.ir.windows import PLANAR, Slide, WindowStep
from omep.compilers.embedded.ops.registry import Operation
from omep.compilers.embedded.selection.conv_costs import doubt
from omep.compilers.embedded.selection.narrow_conv import suits_planar
from omep.compilers.embedded.selection.table import emit_for_kernel, select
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


def _paddings(op: Operation, kernel: Sequence[int]) -> list[tuple[Size, Size]]:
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


def slides(op: Operation, kernel: Sequence[int]) -> list[tuple[Slide, Size]]:
    """For each spatial axis, a slide whose outputs are not yet counted, and the padding after."""
    strides, dilations = (per_axis(op, name, len(kernel), 1) for name in ("strides", "dilations"))
    return [
        (Slide(0, kernel[axis], strides[axis], dilations[axis], before), after)
        for axis, (before, after) in enumerate(_paddings(op, kernel))
    ]


def as_images(x: Tensor) -> Tensor:
    """From ONNX's order of axes to (images, height, width, channels)."""
    return x.permuted([0, 2, 3, 1] if x.rank == 4 else [0, None, 2, 1])


def from_images(images: Tensor, rank: int) -> Tensor:
    return images.permuted([0, 3, 1, 2] if rank == 2 else [0, 3, 2])


def both_slides(slides: Sequence[Slide]) -> tuple[Slide, Slide]:
    return slides[0] if len(slides) == 2 else Slide(1), slides[-1]


def emit_windows(b: Builder, step: WindowStep) -> Tensor:
    """Emits the step, and returns its result in whichever layout has the faster kernel.

    The choice ``layout`` is ``auto``, or ``channels_last`` or ``planar`` to test those kernels.
    """
    candidates, layout = [step], b.target.choices.get("layout", "auto")
    if layout != "channels_last" and suits_planar(b, step):
        target = empty(step.target.dtype, step.target.shape, PLANAR)
        planar = replace(step, target=target, is_planar=True)
        candidates = [planar] if layout == "planar" else [step, planar]
    best = max(candidates, key=lambda candidate: select(b, candidate).gain(b, candidate))
    emit_layer(b, best)
    return best.target


def emit_layer(b: Builder, step: WindowStep) -> None:
    gain = emit_for_kernel(b, step)
    b.gain += doubt(step) * gain


def along(vector: Tensor, axis: int, shape: Sequence[Size]) -> Tensor:
    """The vector laid along one axis of a shape that has its length there."""
    zeros = (0,) * len(shape)
    return vector.restrided(shape, lambda strides: replaced(zeros, axis, strides[0]))


def offsets(indices: Tensor, view: Tensor, axis: int) -> Tensor:
    return indices.map("mul", from_size(view.strides[axis]))


def looked_up(b: Builder, corner: Tensor, tables: Mapping[int, Tensor]) -> Tensor:
    """Along some axes, where the view has size 1, a table gives each index its offset."""
    shape = [tables[a].shape[0] if a in tables else n for a, n in enumerate(corner.shape)]
    shift = from_size(0)
    for axis, table in tables.items():
        shift = compute("add", along(b.in_memory(table), axis, shape).expr, shift)
    return Tensor(tuple(shape), Load(corner.buffer, corner.load.at, shift))
