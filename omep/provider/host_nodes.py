"""Single nodes that a layer above runs in Python, as PyTorch does its own operators."""

from __future__ import annotations

from collections.abc import Callable

from omep.compilers.interface import HostCall
from omep.graph.model import Graph, Node
from omep.provider import host_calls
from omep.provider.claims import Claims, ports
from omep.provider.graph_reader import Offer
from omep.report import NodeReport, RegionReport

#: Each may answer with the function that runs a node. That takes the node's distinct inputs in
#: order, constants too, and returns its outputs; omitted ones count for neither.
finders: list[Callable[[Graph, Node], HostCall | None]] = []


def claim_host_nodes(offer: Offer, claims: Claims) -> list[int]:
    """Claim each node that a finder can run, and return their positions."""
    graph, hosted = offer.graph, []
    for position, node in enumerate(graph.nodes if finders else ()):
        if offer.handles[position].owner:
            continue
        if call := next(filter(None, (finder(graph, node) for finder in finders)), None):
            inputs, outputs = (
                ports(graph, [name for name in dict.fromkeys(names) if name])
                for names in (node.inputs, node.outputs)
            )
            report = RegionReport("torch", (NodeReport(node.name, node.op_type),), 0.0, True)
            claim = claims.add(offer, [position], inputs, outputs, report)
            claim.reads_constants = True
            claim.region.run_in_python(host_calls.plain_handler(call))
            hosted.append(position)
    return hosted
