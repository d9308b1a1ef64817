"""One session's provider: it claims regions of each graph, and connects those that are accepted."""

from __future__ import annotations

import ctypes
import os
import warnings
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

from omep.errors import CompilerNotFoundError, OmepError, OmepWarning, OptionError
from omep.graph.model import DType, Graph
from omep.options import PROVIDER_NAME, Options, parse_options
from omep.provider import abi, graph_reader, host_calls, threads
from omep.provider.creation import Creation
from omep.provider.graph_reader import Offer
from omep.provider.planning import PlannedRegion, plan_graph
from omep.provider.regions import Region
from omep.report import NodeReport, RegionReport

_OPTION_PREFIX = f"ep.{PROVIDER_NAME.lower()}."
#: For memory-safety tests: which end of every buffer lies against a page that cannot be touched.
GUARD_VARIABLE = "_OMEP_GUARD_PAGES"
_GUARD_SIDES = {"end": 1, "start": 2}
#: No compiler knows this domain, so none takes a node that is shown to it there.
_TAKEN_DOMAIN = "omep.taken"
#: The user's own mistakes, and warnings that the user has made errors, never fall back.
_ALWAYS_RAISED = (OptionError, CompilerNotFoundError, Warning)


@dataclass(frozen=True)
class _Claim:
    region: Region
    positions: tuple[int, ...]
    report: RegionReport
    graph_key: Hashable


class Provider:
    def __init__(self, shim: ctypes.CDLL, address: int, creation: Creation) -> None:
        self._shim, self._address, self.creation = shim, address, creation
        self._options = Options()
        #: The latest graph's claims, by the ids of their nodes.
        self._claims: dict[frozenset[int], _Claim] = {}
        self._accepted: list[Region] = []

    def configure(self, session_options: int) -> None:
        config = graph_reader.read_config(self._shim, session_options)
        self._shim.omep_configure(
            self._address,
            self.creation.threads or threads.default_pool_size(),
            _GUARD_SIDES.get(os.environ.get(GUARD_VARIABLE, ""), 0),
            threads.torch_openmp() if config.get("omep.thread_pool") == "openmp" else None,
        )
        ours = {key: value for key, value in config.items() if key.startswith(_OPTION_PREFIX)}
        self._options = parse_options({k.removeprefix(_OPTION_PREFIX): v for k, v in ours.items()})

    def claim(self, graph: int, support: int) -> None:
        self.discard_claims()
        with graph_reader.read_offer(self._shim, graph) as offer:
            self._record(offer, self._choose(offer))
            for claim in self._claims.values():
                self._fuse(support, [offer.handles[p].address for p in claim.positions])

    def claim_to_fail(self, graph: int, support: int) -> None:
        """ONNX Runtime only logs an error here, so claim any node and fail when it is accepted."""
        self.discard_claims()
        with graph_reader.read_offer(self._shim, graph) as offer:
            if free := [handle.address for handle in offer.handles if not handle.owner]:
                self._fuse(support, free[:1])

    def accept(self, graph: int, fused_node: int) -> Region:
        fusion = graph_reader.read_fusion(self._shim, fused_node, graph)
        claim = self._claims.get(fusion.node_ids)
        if claim is None:
            raise OmepError("ONNX Runtime fused other nodes than the provider claimed")
        claim.region.connect(fusion)
        del self._claims[fusion.node_ids]
        self._accepted.append(claim.region)
        ledger = self.creation.ledger
        ledger.regions.append(replace(claim.report, name=fusion.name))
        for node_id in fusion.node_ids:
            del ledger.left[claim.graph_key][node_id]
        return claim.region

    def discard_claims(self) -> None:
        while self._claims:
            self._claims.popitem()[1].region.discard()

    def _fuse(self, support: int, nodes: list[int]) -> None:
        addresses = abi.array_of(ctypes.c_void_p, nodes)
        abi.check(self._shim, self._shim.omep_claim(support, addresses, len(nodes)))

    def _choose(self, offer: Offer) -> Mapping[int, str]:
        """Make the claims, and say why each other node is left."""
        everything = range(len(offer.handles))
        if self.creation.abstain or all(handle.owner for handle in offer.handles):
            return dict.fromkeys(everything, self.creation.abstain)
        try:
            plan = plan_graph(_without_taken_nodes(offer), self._options)
            report = plan.report()
            self.creation.ledger.notes += report.notes
            for planned, region_report in zip(plan.regions, report.regions, strict=True):
                self._load(offer, planned, region_report)
        except _ALWAYS_RAISED:
            raise
        except Exception as error:
            self.discard_claims()
            if self._options.on_error == "raise":
                raise
            reason = f"omep failed on this graph ({type(error).__name__}: {error})"
            warnings.warn(f"{reason}, so it runs on ONNX Runtime", OmepWarning, stacklevel=1)
            return dict.fromkeys(everything, reason)
        return plan.refusals

    def _load(self, offer: Offer, planned: PlannedRegion, report: RegionReport) -> None:
        graph = planned.graph
        inputs, outputs = _dtypes(graph, graph.inputs), _dtypes(graph, graph.outputs)
        region = Region(self._shim, self._address, inputs, outputs)
        node_ids = frozenset(offer.handles[position].id for position in planned.nodes)
        self._claims[node_ids] = _Claim(region, tuple(planned.nodes), report, _key(offer))
        if planned.host_call is not None:
            region.run_in_python(host_calls.plain_handler(planned.host_call))
        else:
            assert planned.library is not None
            constants = list(graph.constants.values())
            region.prepare(planned.library, [constants[i] for i in planned.manifest.weights])

    def _record(self, offer: Offer, refusals: Mapping[int, str]) -> None:
        """Claimed nodes count as left too, until they are accepted."""
        earlier = self.creation.ledger.left_in(_key(offer))
        left = {}
        for position, (node, handle) in enumerate(
            zip(offer.graph.nodes, offer.handles, strict=True)
        ):
            if handle.owner == PROVIDER_NAME or node.domain == PROVIDER_NAME:
                continue
            reason = refusals.get(position, "ONNX Runtime did not accept its region")
            if handle.owner:
                reason = f"{handle.owner} comes earlier in the list of providers"
                reason = earlier[handle.id].reason if handle.id in earlier else reason
            left[handle.id] = NodeReport(node.name, node.op_type, reason)
        self.creation.ledger.left[_key(offer)] = left


def _key(offer: Offer) -> Hashable:
    return offer.scopes, offer.graph.outputs


def _dtypes(graph: Graph, names: tuple[str, ...]) -> dict[str, DType]:
    return {name: graph.types[name].dtype for name in names}


def _without_taken_nodes(offer: Offer) -> Graph:
    nodes = [
        replace(node, domain=_TAKEN_DOMAIN, attributes={}) if handle.owner else node
        for node, handle in zip(offer.graph.nodes, offer.handles, strict=True)
    ]
    if not any(handle.owner for handle in offer.handles):
        return offer.graph
    opsets = {**offer.graph.opsets, _TAKEN_DOMAIN: 1}
    return replace(offer.graph, nodes=tuple(nodes), opsets=opsets)
