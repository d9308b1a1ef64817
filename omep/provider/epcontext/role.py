"""What a session has to do with compiled models: it may open one, or write one.

Every session asks, so the reader and the writer are imported only once they are needed.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from omep.errors import CompiledModelError
from omep.graph.model import Node
from omep.options import PROVIDER_NAME, Options
from omep.provider.claims import Claim, Claims
from omep.provider.epcontext import CPUS_KEY
from omep.provider.graph_reader import Offer

if TYPE_CHECKING:
    from omep.planning.jobs import PlannedRegion
    from omep.provider.epcontext.writer import ContextNode


class ContextRole:
    def __init__(
        self,
        shim: ctypes.CDLL,
        provider: int,
        config: Mapping[str, str],
        options: Options,
        *,
        opens: bool,
    ) -> None:
        self._shim, self._provider = shim, provider
        self._config, self._options, self._opens = config, options, opens
        #: Whether it is ONNX Runtime that saves the EPContext nodes, and not ``omep compile``.
        self.ort_saves = config.get("ep.context_enable") == "1"
        self._writes = self.ort_saves or CPUS_KEY in config
        #: By the address of the region that each stands for.
        self._nodes: dict[int, ContextNode] = {}

    def is_compiled(self, offer: Offer) -> bool:
        """Bodies come first, and do not show the EPContext nodes around them."""
        return bool(offer.scope and self._opens) or any(map(_is_ours, offer.graph.nodes))

    def claim_stored(self, offer: Offer, claims: Claims) -> int:
        """Claim the EPContext nodes. The result is the size of their weights."""
        from omep.provider.epcontext.reader import ContextReader

        reader, size = ContextReader(self._shim, self._config, self._options, offer.model_path), 0
        with contextlib.closing(reader):
            for position, node in enumerate(offer.graph.nodes):
                if not _is_ours(node) or offer.handles[position].owner:
                    continue
                stored = reader.open(offer.graph, node)
                claim = claims.add(offer, [position], stored.inputs, stored.outputs, stored.report)
                claim.region.prepare(stored.library, stored.weights)
                size += sum(weight.nbytes for weight in stored.weights)
        return size

    def check_host_nodes(self, nodes: Sequence[Node]) -> None:
        if self._writes and nodes:
            raise CompiledModelError(f"{nodes[0].name!r} runs in Python, so it cannot be saved")

    def reason_not_to_compile(self, offer: Offer) -> str:
        if not self._writes:
            return ""
        if self.is_compiled(offer):
            raise CompiledModelError("the model is compiled already")
        if self.ort_saves and offer.scope:
            return "ONNX Runtime cannot save compiled code in a body, though `omep compile` can"
        if any(handle.owner for handle in offer.handles):
            return "it is part of a function that ONNX Runtime inlines too late to save its code"
        return ""

    def describe(
        self, offer: Offer, planned: Sequence[PlannedRegion], claims: Sequence[Claim]
    ) -> None:
        """Make each region's EPContext node now, while its weights are still alive."""
        if self._writes:
            from omep.provider.epcontext.writer import ContextWriter

            regions = [(one, claim.report) for one, claim in zip(planned, claims, strict=True)]
            writer = ContextWriter(self._config, self._options)
            nodes, info = writer.describe(regions, offer), writer.compatibility.encode()
            if nodes and not self._shim.omep_set_compatibility(self._provider, info):
                raise MemoryError
            self._nodes = {c.region.address: n for c, n in zip(claims, nodes, strict=True)}

    def node_for(self, claim: Claim) -> ContextNode | None:
        return self._nodes.pop(claim.region.address, None)


def _is_ours(node: Node) -> bool:
    return node.op_type == "EPContext" and node.attributes.get("source") == PROVIDER_NAME.encode()
