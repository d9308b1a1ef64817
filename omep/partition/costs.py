"""What a region's boundary costs, in microseconds at typical sizes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from omep.graph.links import Links
from omep.graph.model import TensorType

_CALL = 0.5
_TENSOR = 1.0
#: A node by itself gains nothing from fusion, and a small one may well lose to ORT's own kernel.
_ALONE = 3.0
#: A tensor at a cut is written whole and read back, where fused kernels might have done neither.
_BYTES_PER_MICROSECOND = 20_000
_TYPICAL_SIZE = 64
#: ORT gives these their input's buffer, where a region must copy it.
_VIEWS = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"})


def typical_bytes(known: TensorType | None) -> int:
    """An unknown first size is taken for a batch of one."""
    if known is None or known.shape is None:
        return 4 * _TYPICAL_SIZE**2
    sizes = (
        size if isinstance(size, int) else _TYPICAL_SIZE if axis else 1
        for axis, size in enumerate(known.shape)
    )
    return math.prod(sizes) * known.dtype.bits // 8


def net_gain(
    links: Links,
    nodes: Sequence[int],
    gains: Mapping[int, float],
    types: Mapping[str, TensorType],
) -> float:
    """The graph's own inputs and outputs are free: ORT reads and writes those too."""
    if all(links.op_type(index) in _VIEWS for index in nodes):
        return 0.0
    inputs, outputs = links.boundary(nodes)
    crossing = [name for name in inputs if name in links.producer]
    crossing += [name for name in outputs if name not in links.outputs]
    traffic = sum(typical_bytes(types.get(name)) for name in crossing) / _BYTES_PER_MICROSECOND
    cost = (_CALL if len(nodes) > 1 else _ALONE) + _TENSOR * len(crossing) + traffic
    return sum(gains.get(index, 0.0) for index in nodes) - cost
