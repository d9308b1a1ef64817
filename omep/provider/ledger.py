"""Gathers a session's report from the several graphs that ONNX Runtime offers."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from omep.report import NodeReport, RegionReport, Report


@dataclass
class Ledger:
    regions: list[RegionReport] = field(default_factory=list)
    #: By graph, then by node id. A graph is offered again after its functions are inlined.
    left: dict[Hashable, dict[int, NodeReport]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def left_in(self, graph: Hashable) -> Mapping[int, NodeReport]:
        return self.left.get(graph, {})

    def report(self) -> Report:
        left = tuple(node for nodes in self.left.values() for node in nodes.values())
        return Report(tuple(self.regions), left, tuple(dict.fromkeys(self.notes)))
