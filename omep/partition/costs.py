"""What a region's boundary costs, in microseconds at typical sizes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from omep.compilers.interface import Survey
from omep.graph.links import Links
from omep.graph.model import DType, Graph, TensorType

FOR_SPEED = "declined for speed"

_CALL = 0.5
_TENSOR = 1.0
#: A node by itself gains nothing from fusion, and a small one may well lose to ORT's own kernel.
_ALONE = 3.0
#: A tensor at a cut is written whole and read back, where fused kernels might have done neither.
_BYTES_PER_MICROSECOND = 20_000
#: A cut costs so many times as much where it also takes back the gain of a spared store.
_UNSTORED = 3
#: Where the nodes' dynamic sizes are large, a tensor at a cut is at least so many times as large.
#: A copy that ORT would not make at all counts that twice over, as the nodes' own large gains do.
_GROWTH = 64
#: Only a large gain is worth a cut that rounds.
_ROUNDING = 200.0
#: ORT gives these their input's buffer, where a region must copy it.
_VIEWS = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"})


def for_speed(why: str) -> str:
    """The report's reason for a node that could be compiled, and is not."""
    return f"{FOR_SPEED}: {why} (placement=all compiles it anyway)"


def _type_of(name: str, graph: Graph, survey: Survey) -> TensorType:
    return survey.types.get(name) or graph.types.get(name) or TensorType(DType.FLOAT32, None)


def cut_would_round(links: Links, names: Iterable[str], survey: Survey) -> bool:
    """Whether any of the values is a float16, which ORT alone would hold in float32."""
    return any(_type_of(name, links.graph, survey).dtype == DType.FLOAT16 for name in names)


def typical_bytes(name: str, graph: Graph, survey: Survey) -> float:
    known = _type_of(name, graph, survey)
    count = survey.counts.get(name, math.prod(known.typical_shape))
    # Beside a half, ORT also writes and reads a float32 copy for the node that it runs.
    return count * (known.dtype.bits / 8 + 4 * (known.dtype == DType.FLOAT16))


def net_gain(links: Links, nodes: Sequence[int], survey: Survey) -> float:
    """The graph's own inputs and outputs are free: ORT reads and writes those too."""
    if all(links.op_type(index) in _VIEWS for index in nodes):
        return 0.0
    inputs, outputs = links.boundary(nodes)
    crossing = [name for name in inputs if name in links.producer]
    crossing += [name for name in outputs if name not in links.outputs]
    cost = (_CALL if len(nodes) > 1 else _ALONE) + _TENSOR * len(crossing)
    cost += _ROUNDING * cut_would_round(links, crossing, survey)
    traffic = [0.0, 0.0]
    for name in crossing:
        time = typical_bytes(name, links.graph, survey) / _BYTES_PER_MICROSECOND
        time *= _UNSTORED if name in survey.unstored and name in outputs else 1
        shape = _type_of(name, links.graph, survey).shape
        is_static = shape is not None and all(isinstance(size, int) for size in shape)
        is_copy = name in outputs and links.op_type(links.producer[name]) in _VIEWS
        growth = 1 if is_static else _GROWTH**2 if is_copy else _GROWTH
        traffic = [traffic[0] + time, traffic[1] + time * growth]
    gains = survey.gains_at_sizes(nodes)
    return min(gain - time for gain, time in zip(gains, traffic, strict=False)) - cost
