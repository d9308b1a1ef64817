"""One session's provider: it decides what to claim in each graph that ONNX Runtime offers."""

from __future__ import annotations

import ctypes
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from omep.errors import (
    CompiledModelError,
    CompileError,
    CompilerNotFoundError,
    OmepError,
    OmepWarning,
    OptionError,
)
from omep.options import PROVIDER_NAME, Options, parse_options
from omep.provider import abi, graph_reader
from omep.provider.claims import Claims
from omep.provider.creation import ASKED_KEY, OPTION_PREFIX, UNASKED, Creation
from omep.provider.epcontext.role import ContextRole
from omep.provider.graph_reader import Offer
from omep.provider.host_nodes import claim_host_nodes

#: For memory-safety tests: which end of every buffer lies against a page that cannot be touched.
GUARD_VARIABLE = "_OMEP_GUARD_PAGES"
_GUARD_SIDES = {"end": 1, "start": 2}
#: The user's own mistakes, and warnings that the user has made errors, never fall back.
_ALWAYS_RAISED = (OptionError, CompilerNotFoundError, CompiledModelError, Warning)


class Provider:
    def __init__(
        self, shim: ctypes.CDLL, address: int, session_options: int, creation: Creation
    ) -> None:
        self._shim, self._address, self._creation = shim, address, creation
        config = creation.config = graph_reader.read_config(shim, session_options)
        shim.omep_configure(
            address,
            creation.pool_size,
            _GUARD_SIDES.get(os.environ.get(GUARD_VARIABLE, ""), 0),
            _torch_openmp() if config.get("omep.thread_pool") == "openmp" else None,
            config.get("session.x64quantprecision") == "1",
        )
        if creation.may_be_picked and ASKED_KEY in config:
            creation.abstain = UNASKED
        self._options = Options() if creation.abstain else _options_in(config)
        self._contexts = ContextRole(
            shim, address, config, self._options, opens=creation.compiled_model
        )
        self.claims = Claims(shim, address)

    def claim(self, graph: int, support: int) -> None:
        self.claims.discard()
        with graph_reader.read_offer(self._shim, graph) as as_read:
            offer = self._without_replaced_constants(as_read)
            hosted = claim_host_nodes(offer, self.claims)
            self._contexts.check_host_nodes([offer.graph.nodes[position] for position in hosted])
            self._creation.report.add_offer(offer, self._choose(_as_taken(offer, hosted)))
            self.claims.submit(offer, support, keep_constants=self._contexts.ort_saves)

    def accept(self, graph: int, fused_node: int) -> tuple[int, int | None]:
        """The fused node's region, and its EPContext node if ONNX Runtime is to save one."""
        fusion = graph_reader.read_fusion(self._shim, fused_node, graph)
        claim, saved = self.claims.connect(fusion), None
        if context := self._contexts.node_for(claim):
            self._creation.contexts.append(context)
            saved = context.create(self._shim, fusion.name) if self._contexts.ort_saves else None
        self._creation.report.accept(claim.region.address, claim.report, fusion)
        self.claims.hand_over(fusion)
        return claim.region.address, saved

    def _without_replaced_constants(self, offer: Offer) -> Offer:
        """ONNX Runtime swaps them in later, so their true values arrive only with a run."""
        graph, known = offer.graph, self._creation.replaced
        for name in graph.constants.keys() - known.keys():
            known[name] = self._shim.omep_is_replaced(self._address, abi.encode(name))
        constants = {name: array for name, array in graph.constants.items() if not known[name]}
        inputs = (*graph.inputs, *(name for name in graph.constants if known[name]))
        return replace(offer, graph=replace(graph, inputs=inputs, constants=constants))

    def _choose(self, offer: Offer) -> Mapping[int, str]:
        """Make the claims, and say why each other node is left."""
        creation = self._creation
        if reason := self._reason_to_abstain(offer):
            return _all_left(offer, reason)
        if self._contexts.is_compiled(offer):
            creation.copied_bytes += self._contexts.claim_stored(offer, self.claims)
            if self._options.verify:
                creation.report.notes.append("verify needs the model that this was compiled from.")
            return _all_left(offer, "it was left when the model was compiled ahead")
        if self._options.placement == "auto" and creation.replaces_any(offer.graph.inputs):
            reason = "the session shares its weights, which only ONNX Runtime can pack ahead"
            return _all_left(offer, reason)
        return self._compile(offer)

    def _reason_to_abstain(self, offer: Offer) -> str:
        if all(handle.owner for handle in offer.handles):
            return "another provider has it"
        if offer.scope and offer.scope.op_type == "SequenceMap":
            return "ONNX Runtime rewrites a SequenceMap as a Loop, and cannot move compiled code"
        return self._creation.abstain or self._contexts.reason_not_to_compile(offer)

    def _compile(self, offer: Offer) -> Mapping[int, str]:
        from omep.provider.planned import claim_planned  # A compiled model needs no planner.

        hosted = len(self.claims)
        try:
            plan, made = claim_planned(offer, self.claims, self._options, self._creation)
            self._contexts.describe(offer, plan.regions, made)
            return plan.refusals
        except _ALWAYS_RAISED:
            raise
        except Exception as error:
            self.claims.discard(keep=hosted)
            reason = f"omep failed on this graph ({type(error).__name__}: {error})"
            if self._options.on_error == "raise":
                if isinstance(error, OmepError):
                    raise
                # ONNX Runtime's class would answer some of Python's own errors with a retry.
                raise CompileError(reason) from error
            warnings.warn(f"{reason}, so it runs on ONNX Runtime", OmepWarning, stacklevel=1)
            return _all_left(offer, reason)


def _options_in(config: Mapping[str, str]) -> Options:
    ours = (key for key in config if key.startswith(OPTION_PREFIX) and key != ASKED_KEY)
    return parse_options({key.removeprefix(OPTION_PREFIX): config[key] for key in ours})


def _all_left(offer: Offer, reason: str) -> dict[int, str]:
    return dict.fromkeys(range(len(offer.handles)), reason)


def _as_taken(offer: Offer, positions: Sequence[int]) -> Offer:
    handles = list(offer.handles)
    for position in positions:
        handles[position] = replace(handles[position], owner=PROVIDER_NAME)
    return replace(offer, handles=tuple(handles))


def _torch_openmp() -> Any:
    """The shim's ``openmp`` struct for PyTorch's runtime, or ``None`` if there is none."""
    try:
        # A look-up in a library also searches those that it links.
        library = ctypes.CDLL(sys.modules["torch._C"].__file__)
        functions = library.GOMP_parallel, library.omp_get_max_threads
    except (KeyError, OSError, AttributeError):
        return None
    return abi.array_of(ctypes.c_void_p, [ctypes.cast(f, ctypes.c_void_p) for f in functions])
