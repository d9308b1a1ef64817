"""One session's provider: it claims regions of each graph, and connects those that are accepted."""

from __future__ import annotations

import ctypes
import os
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from omep.errors import (
    CompiledModelError,
    CompileError,
    CompilerNotFoundError,
    OmepError,
    OmepWarning,
    OptionError,
)
from omep.graph.model import DType, Graph, Node
from omep.native.platform.host import physical_cores
from omep.options import PROVIDER_NAME, Options, parse_options
from omep.provider import abi, graph_reader, host_calls, host_nodes, threads
from omep.provider.creation import CPUS_KEY, Creation
from omep.provider.graph_reader import Offer
from omep.provider.regions import Region
from omep.report import NodeReport, RegionReport

if TYPE_CHECKING:
    from omep.planning.planner import PlannedRegion
    from omep.provider.epcontext.writer import ContextNode

OPTION_PREFIX = f"ep.{PROVIDER_NAME.lower()}."
#: For memory-safety tests: which end of every buffer lies against a page that cannot be touched.
GUARD_VARIABLE = "_OMEP_GUARD_PAGES"
_GUARD_SIDES = {"end": 1, "start": 2}
#: No compiler knows this domain, so none takes a node that is shown to it there.
_TAKEN_DOMAIN = "omep.taken"
#: The user's own mistakes, and warnings that the user has made errors, never fall back.
_ALWAYS_RAISED = (OptionError, CompilerNotFoundError, CompiledModelError, Warning)


@dataclass
class _Claim:
    region: Region
    positions: Sequence[int]
    report: RegionReport
    #: What stands for the region in a model that is being compiled ahead.
    context: ContextNode | None = None
    #: Whether constants arrive as inputs, so that ONNX Runtime must keep them.
    reads_constants: bool = False


class Provider:
    def __init__(self, shim: ctypes.CDLL, address: int, creation: Creation) -> None:
        self._shim, self._address, self.creation = shim, address, creation
        self._options = Options()
        self._threads = creation.threads or physical_cores()
        #: Whether regions get EPContext nodes, and whether it is ONNX Runtime that saves them.
        self._compiles_ahead = self._ort_saves = False
        #: The latest graph in the ledger, and its claims by the ids of their nodes.
        self._graph_key: Hashable = None
        self._claims: dict[frozenset[int], _Claim] = {}
        self._accepted: list[Region] = []

    def configure(self, session_options: int) -> None:
        config = self.creation.config = graph_reader.read_config(self._shim, session_options)
        self._shim.omep_configure(
            self._address,
            self._threads,
            _GUARD_SIDES.get(os.environ.get(GUARD_VARIABLE, ""), 0),
            threads.torch_openmp() if config.get("omep.thread_pool") == "openmp" else None,
            config.get("session.x64quantprecision") == "1",
        )
        self._ort_saves = config.get("ep.context_enable") == "1"
        self._compiles_ahead = self._ort_saves or CPUS_KEY in config
        ours = {key: value for key, value in config.items() if key.startswith(OPTION_PREFIX)}
        self._options = parse_options({k.removeprefix(OPTION_PREFIX): v for k, v in ours.items()})

    def claim(self, graph: int, support: int) -> None:
        self.discard_claims()
        with graph_reader.read_offer(self._shim, graph) as as_read:
            offer = replace(as_read, graph=self._without_replaced_constants(as_read.graph))
            self._graph_key = self.creation.ledger.key_for(offer.scope, offer.graph.outputs)
            hosted = self._claim_host_nodes(offer)
            self._record(offer, self._choose(_hiding(offer, hosted)))
            for claim in self._claims.values():
                nodes = [offer.handles[position].address for position in claim.positions]
                self._fuse(support, nodes, claim.reads_constants or self._ort_saves)

    def claim_to_fail(self, graph: int, support: int) -> None:
        """ONNX Runtime only logs an error here, so claim any node and fail when it is accepted."""
        self.discard_claims()
        with graph_reader.read_offer(self._shim, graph) as offer:
            if free := [handle.address for handle in offer.handles if not handle.owner]:
                self._fuse(support, free[:1], keep_constants=True)

    def accept(self, graph: int, fused_node: int) -> tuple[Region, int | None]:
        """The fused node's region, and its EPContext node if the model is compiled ahead."""
        fusion = graph_reader.read_fusion(self._shim, fused_node, graph)
        claim = self._claims.get(fusion.node_ids)
        if claim is None:
            raise OmepError("ONNX Runtime fused other nodes than the provider claimed")
        claim.region.connect(fusion)
        context = None
        if claim.context:
            self.creation.contexts.append(claim.context)
            context = claim.context.create(self._shim, fusion.name) if self._ort_saves else None
        ledger = self.creation.ledger
        ledger.regions[claim.region.address] = replace(claim.report, name=fusion.name)
        for node_id in fusion.node_ids:
            del ledger.left[self._graph_key][node_id]
        self._accepted.append(self._claims.pop(fusion.node_ids).region)
        return claim.region, context

    def discard_claims(self) -> None:
        while self._claims:
            self._claims.popitem()[1].region.discard()

    def _fuse(self, support: int, nodes: list[int], keep_constants: bool) -> None:
        addresses = abi.array_of(ctypes.c_void_p, nodes)
        status = self._shim.omep_claim(support, addresses, len(nodes), not keep_constants)
        abi.check(self._shim, status)

    def _without_replaced_constants(self, graph: Graph) -> Graph:
        """ONNX Runtime swaps them in later, so their true values arrive only with a run."""
        known = self.creation.replaced
        for name in graph.constants.keys() - known.keys():
            known[name] = self._shim.omep_is_replaced(self._address, abi.encode(name))
        constants = {name: array for name, array in graph.constants.items() if not known[name]}
        inputs = (*graph.inputs, *(name for name in graph.constants if known[name]))
        return replace(graph, inputs=inputs, constants=constants)

    def _reads_replaced_constants(self, graph: Graph) -> bool:
        return any(map(self.creation.replaced.get, graph.inputs))

    def _claim_host_nodes(self, offer: Offer) -> set[int]:
        graph, hosted = offer.graph, set()
        for position, node in enumerate(graph.nodes if host_nodes.finders else ()):
            call = None if offer.handles[position].owner else host_nodes.find(graph, node)
            if call is None:
                continue
            if self._compiles_ahead:
                raise CompiledModelError(f"{node.name!r} runs in Python, so it cannot be saved")
            inputs, outputs = (
                _ports(graph, [name for name in dict.fromkeys(names) if name])
                for names in (node.inputs, node.outputs)
            )
            region = Region(self._shim, self._address, inputs, outputs)
            report = RegionReport("torch", (NodeReport(node.name, node.op_type),), 0.0, True)
            self._add_claim(offer, region, [position], report).reads_constants = True
            region.run_in_python(host_calls.plain_handler(call))
            hosted.add(position)
        return hosted

    def _choose(self, offer: Offer) -> Mapping[int, str]:
        """Make the claims, and say why each other node is left."""
        everything = range(len(offer.handles))
        if reason := self._reason_to_abstain(offer):
            return dict.fromkeys(everything, reason)
        if self._is_compiled(offer):
            self._claim_stored(offer)
            return dict.fromkeys(everything, "it was left when the model was compiled ahead")
        if self._options.placement == "auto" and self._reads_replaced_constants(offer.graph):
            reason = "the session shares its weights, which only ONNX Runtime can pack ahead"
            return dict.fromkeys(everything, reason)
        hosted = set(self._claims)
        try:
            return self._claim_planned(offer)
        except _ALWAYS_RAISED:
            raise
        except Exception as error:
            for node_ids in self._claims.keys() - hosted:
                self._claims.pop(node_ids).region.discard()
            reason = f"omep failed on this graph ({type(error).__name__}: {error})"
            if self._options.on_error == "raise":
                if isinstance(error, OmepError):
                    raise
                # ONNX Runtime's class would answer some of Python's own errors with a retry.
                raise CompileError(reason) from error
            warnings.warn(f"{reason}, so it runs on ONNX Runtime", OmepWarning, stacklevel=1)
            return dict.fromkeys(everything, reason)

    def _is_compiled(self, offer: Offer) -> bool:
        """Bodies come first, and do not show the EPContext nodes around them."""
        if offer.scope and self.creation.compiled_model:
            return True
        return any(map(_is_our_context, offer.graph.nodes))

    def _reason_to_abstain(self, offer: Offer) -> str:
        if all(handle.owner for handle in offer.handles):
            return "another provider has it"
        if host_nodes.only.get():
            return "the session does not ask for the provider"
        if self._compiles_ahead and self._is_compiled(offer):
            raise CompiledModelError("the model is compiled already")
        if offer.scope and offer.scope.op_type == "SequenceMap":
            return "ONNX Runtime rewrites a SequenceMap as a Loop, and cannot move compiled code"
        if self._ort_saves and offer.scope:
            return "ONNX Runtime cannot save compiled code in a body, though `omep compile` can"
        if self._compiles_ahead and any(handle.owner for handle in offer.handles):
            return "it is part of a function that ONNX Runtime inlines too late to save its code"
        return self.creation.abstain

    def _claim_stored(self, offer: Offer) -> None:
        from omep.provider.epcontext.reader import ContextReader

        reader = ContextReader(self.creation.config, self._options, offer.model_path)
        for position, node in enumerate(offer.graph.nodes):
            if _is_our_context(node) and not offer.handles[position].owner:
                stored = reader.open(offer.graph, node)
                region = Region(self._shim, self._address, stored.inputs, stored.outputs)
                self._add_claim(offer, region, [position], stored.report)
                region.prepare(stored.library, stored.weights)
                self.creation.copied_bytes += sum(weight.nbytes for weight in stored.weights)
        if self._options.verify:
            self.creation.ledger.notes.append("verify needs the model that this was compiled from.")

    def _claim_planned(self, offer: Offer) -> Mapping[int, str]:
        from omep.planning.planner import plan_graph

        plan = plan_graph(_without_taken_nodes(offer), self._options, depth=int(bool(offer.scope)))
        report = plan.report()
        self.creation.ledger.notes += report.notes
        regions = list(zip(plan.regions, report.regions, strict=True))
        claims = [self._load(offer, *pair) for pair in regions]
        if self._compiles_ahead:
            from omep.provider.epcontext.writer import ContextWriter

            writer = ContextWriter(self.creation.config, self._options)
            for claim, node in zip(claims, writer.describe(regions, offer), strict=True):
                claim.context = node
        return plan.refusals

    def _add_claim(
        self, offer: Offer, region: Region, positions: Sequence[int], report: RegionReport
    ) -> _Claim:
        claim = _Claim(region, positions, report)
        self._claims[frozenset(offer.handles[position].id for position in positions)] = claim
        return claim

    def _load(self, offer: Offer, planned: PlannedRegion, report: RegionReport) -> _Claim:
        graph = planned.graph
        inputs, outputs = _ports(graph, graph.inputs), _ports(graph, graph.outputs)
        region = Region(self._shim, self._address, inputs, outputs)
        claim = self._add_claim(offer, region, planned.nodes, report)
        claim.reads_constants = self._reads_replaced_constants(graph)
        if planned.host_call is not None:
            region.run_in_python(host_calls.plain_handler(planned.host_call))
        else:
            assert planned.library is not None
            constants = list(graph.constants.values())
            region.prepare(planned.library, [constants[i] for i in planned.manifest.weights])
            self.creation.copied_bytes += sum(constant.nbytes for constant in constants)
        if self._options.verify:
            self._verify(region, planned)
        return claim

    def _verify(self, region: Region, planned: PlannedRegion) -> None:
        from omep.provider.verification import Verifier, is_random

        ledger, address = self.creation.ledger, region.address
        if is_random(planned.graph):
            ledger.notes.append("verify skips a region that has a random operator.")
            return
        verifier = Verifier(
            planned.graph,
            planned.host_call,
            runs=self._options.verify,
            precision=self._options.precision,
            threads=self._threads,
            config=self.creation.config,
            on_pass=(lambda: None) if planned.host_call else region.way_to_run_natively(),
            on_mismatch=lambda reason: ledger.give_back(address, reason),
        )
        region.run_in_python(verifier)

    def _record(self, offer: Offer, refusals: Mapping[int, str]) -> None:
        """Claimed nodes count as left too, until they are accepted."""
        earlier = self.creation.ledger.left_in(self._graph_key)
        left = {}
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
        self.creation.ledger.left[self._graph_key] = left


def _is_our_context(node: Node) -> bool:
    return node.op_type == "EPContext" and node.attributes.get("source") == PROVIDER_NAME.encode()


def _ports(graph: Graph, names: Sequence[str]) -> list[tuple[str, DType]]:
    return [(name, graph.types[name].dtype) for name in names]


def _hiding(offer: Offer, positions: set[int]) -> Offer:
    handles = list(offer.handles)
    for position in positions:
        handles[position] = replace(handles[position], owner=PROVIDER_NAME)
    return replace(offer, handles=tuple(handles))


def _without_taken_nodes(offer: Offer) -> Graph:
    if not any(handle.owner for handle in offer.handles):
        return offer.graph
    nodes = [
        replace(node, domain=_TAKEN_DOMAIN, attributes={}) if handle.owner else node
        for node, handle in zip(offer.graph.nodes, offer.handles, strict=True)
    ]
    opsets = {**offer.graph.opsets, _TAKEN_DOMAIN: 1}
    return replace(offer.graph, nodes=tuple(nodes), opsets=opsets)
