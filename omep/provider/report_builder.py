"""Gathers a session's report from the several graphs that ONNX Runtime offers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from omep.options import PROVIDER_NAME
from omep.report import NodeReport, RegionReport, Report

if TYPE_CHECKING:
    from omep.provider.graph_reader import Fusion, Offer


class ReportBuilder:
    def __init__(self) -> None:
        self.notes: list[str] = []
        self.state = "ready"
        #: By the region's address in the shim.
        self._regions: dict[int, RegionReport] = {}
        #: By graph, then by node id. A graph is offered again after its functions are inlined.
        self._left: dict[Hashable, dict[int, NodeReport]] = {}
        self._offers: Counter[Hashable] = Counter()
        self._latest: Hashable = None

    def add_offer(self, offer: Offer, refusals: Mapping[int, str]) -> None:
        """Claimed nodes count as left too, until they are accepted."""
        self._latest = self._key_for(offer)
        earlier, left = self._left.get(self._latest, {}), {}
        for position, handle in enumerate(offer.handles):
            node = offer.graph.nodes[position]
            if PROVIDER_NAME in (handle.owner, node.domain):
                continue
            reason = refusals.get(position, "ONNX Runtime did not accept its region")
            if handle.owner:
                reason = f"{handle.owner} comes earlier in the list of providers"
                reason = earlier[handle.id].reason if handle.id in earlier else reason
            name = node.name or next(iter(node.outputs), "")
            left[handle.id] = NodeReport(name, node.op_type, reason)
        self._left[self._latest] = left

    def accept(self, region: int, report: RegionReport, fusion: Fusion) -> None:
        """ONNX Runtime has fused a region of the latest offer."""
        self._regions[region] = replace(report, name=fusion.name)
        for node_id in fusion.node_ids:
            del self._left[self._latest][node_id]

    def give_back(self, region: int, reason: str) -> None:
        """ONNX Runtime runs the region's nodes after all."""
        nodes = self._regions.pop(region).nodes
        self._left[region] = {i: replace(node, reason=reason) for i, node in enumerate(nodes)}

    def build(self) -> Report:
        left = tuple(node for nodes in self._left.values() for node in nodes.values())
        notes = tuple(dict.fromkeys(self.notes))
        return Report(tuple(self._regions.values()), left, notes, self.state)

    def _key_for(self, offer: Offer) -> Hashable:
        """Bodies may look alike, but each round offers them in one order, and the model last."""
        looks = offer.scope, offer.graph.outputs
        self._offers[looks] += 1
        key = looks, self._offers[looks]
        if offer.scope is None:
            self._offers.clear()
        return key
