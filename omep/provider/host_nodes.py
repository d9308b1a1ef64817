"""Single nodes that a layer above runs in Python, as PyTorch does its own operators."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

from omep.compilers.interface import HostCall
from omep.graph.model import Graph, Node

#: Each may answer with the function that runs a node. That takes the node's distinct inputs in
#: order, constants too, and returns its outputs; omitted ones count for neither.
finders: list[Callable[[Graph, Node], HostCall | None]] = []
#: While it is set, new sessions give the provider these nodes and no others.
only: ContextVar[bool] = ContextVar("omep_only_host_nodes", default=False)


def find(graph: Graph, node: Node) -> HostCall | None:
    return next((call for finder in finders if (call := finder(graph, node))), None)
