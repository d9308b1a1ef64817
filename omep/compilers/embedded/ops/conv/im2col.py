"""A convolution of bytes, as the integer product of its patches with its filters."""

from __future__ import annotations

from collections.abc import Sequence

from omep.compilers.embedded.builder import Builder
from omep.compilers.embedded.ir.arithmetic import cast
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.ir.windows import Slide
from omep.compilers.embedded.ops.conv import sliding
from omep.compilers.embedded.ops.quantization.quantized import Quantized
from omep.compilers.embedded.target import Target
from omep.graph import symbolic as sym
from omep.graph.model import DType


def gain_for_each_output(target: Target, x: Quantized, weights: Quantized) -> float:
    """Microseconds. ORT goes from bytes to bytes in one kernel, and copies no patches."""
    depth = sym.hint(sym.product(weights.values.shape[1:]))
    if target.has_byte_dots or not (target.is_native and target.lanes == 8):
        # Only on plain AVX2 is omep known to be faster.
        return -1e-3 - depth * 3e-6
    # ORT runs some operators on signed bytes in float32.
    return depth * 3e-7 - (6e-4 if x.values.dtype == DType.UINT8 else 2e-4)


def can_multiply_patches(x: Quantized, weights: Quantized, groups: int) -> bool:
    axes = range(x.values.rank)
    return groups == 1 and x.is_uniform_along(*axes) and weights.is_uniform_along(*axes[1:])


def patches_and_filters(
    b: Builder, x: Quantized, weights: Quantized, slides: Sequence[Slide]
) -> tuple[Quantized, Quantized]:
    """Of shapes (images, height, width, depth) and (depth, filters)."""
    both, channels = sliding.both_slides(slides), weights.values.shape[1]
    images = sliding.as_images(x.values)
    images = images.restrided((*images.shape[:3], channels), lambda strides: strides)
    widths = [
        (s.pad, sym.maximum((s.outputs - 1) * s.stride + s.span - s.pad - size, 0))
        for s, size in zip(both, images.shape[1:3], strict=True)
    ]
    zero = Tensor(x.values.shape, cast(x.zero, x.values.dtype)).arranged([])
    images = b.padded(images, [(0, 0), *widths, (0, 0)], zero)
    down, across = both
    windows = images.restrided(
        (images.shape[0], down.outputs, across.outputs, down.taps, across.taps, channels),
        lambda s: (
            *(s[0], s[1] * down.stride, s[2] * across.stride),
            *(s[1] * down.dilation, s[2] * across.dilation, s[3]),
        ),
    )
    depth = sym.product(windows.shape[3:])
    patches = b.reshape(windows, (*windows.shape[:3], depth))
    filters = b.reshape(sliding.as_images(weights.values), (weights.values.shape[0], depth))
    return x.moved(patches, [None] * 4), weights.moved(filters.swapped(0, 1), [None, 0])
