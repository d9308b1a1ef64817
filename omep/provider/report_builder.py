"""Gathers a session's report from the several graphs that ONNX Runtime offers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace

from omep.report import NodeReport, RegionReport, Report


@dataclass
class Ledger:
    #: By the region's address in the shim.
    regions: dict[int, RegionReport] = field(default_factory=dict)
    #: By graph, then by node id. A graph is offered again after its functions are inlined.
    left: dict[Hashable, dict[int, NodeReport]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    _offers: Counter[Hashable] = field(default_factory=Counter)

    def key_for(self, scope: Hashable | None, outputs: tuple[str, ...]) -> Hashable:
        """Bodies may look alike, but each round offers them in one order, and the model last."""
        self._offers[scope, outputs] += 1
        key = scope, outputs, self._offers[scope, outputs]
        if scope is None:
            self._offers.clear()
        return key

    def left_in(self, graph: Hashable) -> Mapping[int, NodeReport]:
        return self.left.get(graph, {})

    def give_back(self, region: int, reason: str) -> None:
        """ONNX Runtime runs the region's nodes after all."""
        nodes = self.regions.pop(region).nodes
        self.left[region] = {i: replace(node, reason=reason) for i, node in enumerate(nodes)}

    def report(self) -> Report:
        left = tuple(node for nodes in self.left.values() for node in nodes.values())
        return Report(tuple(self.regions.values()), left, tuple(dict.fromkeys(self.notes)))
