"""From a region that disagrees with ORT to the few nodes that are to blame."""

from __future__ import annotations

import bisect
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from omep.analysis.models import one_line
from omep.comparison.rounding import Referee
from omep.graph.links import Links
from omep.graph.model import Array, Graph
from omep.graph.onnx_io import to_model
from omep.options import PROVIDER_NAME, parse_options
from omep.session.inference_session import InferenceSession


@dataclass(frozen=True)
class Fault:
    #: The fewest nodes that still disagree. The last is the first whose result differs.
    graph: Graph
    feeds: Mapping[str, Array]
    #: ``None`` if the nodes agree with ORT.
    difference: str | None


def _run(graph: Graph, feeds: Mapping[str, Array], options: Mapping[str, Any] | None) -> Any:
    """The graph is as ORT has already optimized it, so nothing is optimized again."""
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.log_severity_level = 4
    provider = "CPUExecutionProvider" if options is None else (PROVIDER_NAME, dict(options))
    session = InferenceSession(to_model(graph).SerializeToString(), settings, [provider])
    return session.run(None, {name: feeds[name] for name in graph.inputs})


class _Narrowing:
    def __init__(self, region: Graph, feeds: Mapping[str, Array], options: Mapping[str, Any]):
        self.links = Links(region)
        self._feeds = feeds
        self._options = options

    def attempt(self, nodes: Sequence[int]) -> Fault:
        """Run the nodes alone on both engines, from ORT's values of their inputs."""
        region = self.links.graph
        piece = self.links.cut(nodes, region.types)
        feeds = {name: self._feeds[name] for name in piece.inputs if name in self._feeds}
        if inner := tuple(name for name in piece.inputs if name not in feeds):
            values = _run(replace(region, outputs=inner), self._feeds, None)
            feeds.update(zip(inner, values, strict=True))
        if not piece.outputs:
            return Fault(piece, feeds, None)
        wanted = _run(piece, feeds, None)
        try:
            got = _run(piece, feeds, self._options)
        except Exception as error:  # To fail where ORT does not is to disagree.
            return Fault(piece, feeds, f"it failed: {one_line(error)}")
        referee = Referee(to_model(piece), parse_options(self._options).precision)
        return Fault(piece, feeds, referee.disagreement(got, wanted, feeds))

    def ancestors(self, last: int) -> list[int]:
        found = {last}
        for index in range(last, -1, -1):
            if index in found:
                found.update(self.links.before[index])
        return sorted(found)


def narrow(region: Graph, feeds: Mapping[str, Array], options: Mapping[str, Any]) -> Fault:
    """Two binary searches: for the first node that differs, then for the nodes that it needs.

    A fault of a fused kernel shows only with the node's neighbours. If the region agrees when it
    stands alone, the result is all of it, with no difference.
    """
    search = _Narrowing(region, feeds, options)

    def differs(nodes: Sequence[int]) -> bool:
        return search.attempt(nodes).difference is not None

    everything = range(len(region.nodes))
    if (whole := search.attempt(everything)).difference is None:
        return whole
    last = bisect.bisect(everything[:-1], False, key=lambda end: differs(range(end + 1)))
    nodes = search.ancestors(last)
    if not differs(nodes):
        nodes = list(range(last + 1))
    kept = 1
    while kept < len(nodes) and not differs(nodes[-kept:]):
        kept *= 2
    counts = range(kept // 2 + 1, min(kept, len(nodes)))
    kept = counts.start + bisect.bisect(counts, False, key=lambda count: differs(nodes[-count:]))
    return search.attempt(nodes[-kept:])


def write_reproducer(folder: Path, fault: Fault, options: Mapping[str, Any]) -> None:
    folder.mkdir()
    (folder / "model.onnx").write_bytes(to_model(fault.graph).SerializeToString())
    # By position, for a tensor's name may be no name for a file.
    np.savez(folder / "inputs.npz", *(fault.feeds[name] for name in fault.graph.inputs))
    (folder / "options.json").write_text(json.dumps(dict(options), indent=1) + "\n", "utf-8")
    script = resources.files("omep.analysis").joinpath("reproduce.py.in").read_text("utf-8")
    (folder / "reproduce.py").write_text(script, "utf-8")
