"""The regions that a provider has claimed in the latest graph, until they are accepted."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

from omep.errors import OmepError
from omep.graph.model import Graph
from omep.provider import abi
from omep.provider.graph_reader import Fusion, Offer, read_offer
from omep.provider.regions import Ports, Region
from omep.report import RegionReport


@dataclass
class Claim:
    region: Region
    positions: Sequence[int]
    report: RegionReport
    #: Whether constants arrive as inputs, so that ONNX Runtime must keep them.
    reads_constants: bool = False


def ports(graph: Graph, names: Sequence[str]) -> Ports:
    return [(name, graph.types[name].dtype) for name in names]


class Claims:
    def __init__(self, shim: ctypes.CDLL, provider: int) -> None:
        self._shim, self._provider = shim, provider
        #: By the ids of their nodes, oldest first.
        self._open: dict[frozenset[int], Claim] = {}
        #: The shim uses what these hold for as long as the session lives.
        self._accepted: list[Region] = []

    def __len__(self) -> int:
        return len(self._open)

    def add(
        self,
        offer: Offer,
        positions: Sequence[int],
        inputs: Ports,
        outputs: Ports,
        report: RegionReport,
    ) -> Claim:
        claim = Claim(Region(self._shim, self._provider, inputs, outputs), positions, report)
        self._open[frozenset(offer.handles[position].id for position in positions)] = claim
        return claim

    def submit(self, offer: Offer, support: int, *, keep_constants: bool) -> None:
        """Ask ONNX Runtime to fuse the nodes of each claim. That cannot be taken back."""
        for claim in self._open.values():
            keep = keep_constants or claim.reads_constants
            _fuse(self._shim, offer, claim.positions, support, keep)

    def connect(self, fusion: Fusion) -> Claim:
        """The claim for a fused node, with its region's inputs and outputs in place."""
        claim = self._open.get(fusion.node_ids)
        if claim is None:
            raise OmepError("ONNX Runtime fused other nodes than the provider claimed")
        claim.region.connect(fusion)
        return claim

    def hand_over(self, fusion: Fusion) -> None:
        """From now on it is the shim that frees the region."""
        self._accepted.append(self._open.pop(fusion.node_ids).region)

    def discard(self, keep: int = 0) -> None:
        """Free all but the oldest ``keep``."""
        while len(self._open) > keep:
            self._open.popitem()[1].region.discard()


def claim_to_fail(shim: ctypes.CDLL, graph: int, support: int) -> None:
    """ONNX Runtime only logs an error in claiming, so claim any node and fail on its acceptance."""
    with read_offer(shim, graph) as offer:
        if free := [i for i, handle in enumerate(offer.handles) if not handle.owner]:
            _fuse(shim, offer, free[:1], support, keep_constants=True)


def _fuse(
    shim: ctypes.CDLL, offer: Offer, positions: Sequence[int], support: int, keep_constants: bool
) -> None:
    nodes = abi.array_of(ctypes.c_void_p, [offer.handles[i].address for i in positions])
    abi.check(shim, shim.omep_claim(support, nodes, len(nodes), not keep_constants))
