"""A convolution's windows as the rows of a GEMM's A: read where they lie, or copied."""

from __future__ import annotations

from dataclasses import replace

from omep.compilers.embedded.builder import Builder
from omep.compilers.embedded.ir.calls import Batch
from omep.compilers.embedded.ir.tensor import Tensor, empty
from omep.compilers.embedded.ir.windows import Windows
from omep.compilers.embedded.kernels.gemm.calls import MOST_GATHERED, Gemm, GemmWindows
from omep.graph import symbolic as sym

#: As few as a pixel's colours.
_FEW_PLANES = 4


def _interleaved(b: Builder, planes: Tensor) -> Tensor:
    """Channels last. Each plane has a loop of its own, whose vectors run along the pixels."""
    images = empty(planes.dtype, planes.shape)
    for channel in range(sym.hint(planes.shape[3])):
        b.store(images.sliced(3, channel, 1), planes.sliced(3, channel, 1))
    return images


def padded_windows(b: Builder, windows: Windows, fill: Tensor | None = None) -> Windows:
    """Over dense images that hold their padding, which is the fill, or zero."""
    images, padding = windows.images, tuple(windows.padding())
    if windows.has_planar_images and 1 < sym.hint(images.shape[3]) <= _FEW_PLANES:
        images = b.once(_interleaved, images)
    return windows.over_padded(b.once(Builder.padded, images, padding, fill))


def taps_of(padded: Windows) -> Tensor:
    """A view of shape (images, height, width, taps down, taps across, channels)."""
    y, x = padded.y, padded.x
    return padded.images.restrided(
        (*padded.positions, y.taps, x.taps, padded.images.shape[3]),
        lambda s: (
            s[0],
            s[1] * y.stride,
            s[2] * x.stride,
            s[1] * y.dilation,
            s[2] * x.dilation,
            s[3],
        ),
        (0, -y.pad, -x.pad, 0),
    )


def im2col(b: Builder, windows: Windows, fill: Tensor | None = None) -> Tensor:
    """Each window as a row, by tap and then by channel. Padding is the fill, or zero."""
    taps = taps_of(padded_windows(b, windows, fill))
    return b.reshape(taps, (*windows.positions, sym.product(taps.shape[3:])))


def _pixel_bytes(windows: Windows) -> int:
    return sym.hint(windows.images.shape[3]) * windows.images.dtype.bits // 8


def can_read_in_place(b: Builder, windows: Windows) -> bool:
    """Whether the GEMM's driver can find the windows. AMX loads only rows that lie evenly apart."""
    size = _pixel_bytes(windows)
    fits = size % b.target.step_bytes == 0 or size * windows.taps <= MOST_GATHERED
    return fits and not b.target.uses_amx


def over_windows(b: Builder, gemm: Gemm, padded: Windows) -> Gemm:
    """The call with these windows as its A."""
    taps, width, size = taps_of(padded), padded.images.dtype.bits // 8, _pixel_bytes(padded)
    *pixels, down, across, _ = (stride * width for stride in taps.strides)
    start = (taps.load.at.offset - padded.images.load.at.offset) * width
    # Taps that lie side by side are one run.
    joined = padded.x.taps if padded.x.dilation == 1 else 1
    offsets = tuple(
        start + i * down + j * across
        for i in range(padded.y.taps)
        for j in range(padded.x.taps // joined)
    )
    is_gathered = size % b.target.step_bytes != 0
    positions = Batch(3, padded.positions, tuple(pixels))
    found = GemmWindows(positions, len(offsets), size * joined, offsets, is_gathered)
    return replace(gemm, a=padded.images, a_batch=Batch.over((), ()), lda=0, windows=found)
