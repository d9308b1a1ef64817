"""Says where the rank was lost that a refused node lacks."""

from __future__ import annotations

import re
from collections.abc import Mapping

from omep.compilers.interface import UNKNOWN_RANK, Survey
from omep.graph.links import values_read
from omep.graph.model import Graph

_POSITION = re.compile(rf"(?<=^{UNKNOWN_RANK}: )(node|input) #(\d+)")


def lost_ranks(graph: Graph, survey: Survey) -> dict[int, str]:
    """Fuller reasons. They hold positions, since graphs that differ only in names share a plan."""
    if UNKNOWN_RANK not in survey.refusals.values():
        return {}
    types = {**graph.types, **survey.types}

    def is_unranked(name: str) -> bool:
        return name in types and types[name].shape is None

    causes = {
        name: f"input #{position} has no declared shape"
        for position, name in enumerate(graph.inputs)
        if is_unranked(name)
    }
    reasons = {}
    for position, node in enumerate(graph.nodes):
        cause = next((causes[name] for name in values_read(node) if name in causes), None)
        if cause and survey.refusals.get(position) == UNKNOWN_RANK:
            reasons[position] = f"{UNKNOWN_RANK}: {cause}"
        for name in filter(is_unranked, node.outputs):
            causes[name] = cause or f"node #{position} lost it"
    return reasons


def with_names(graph: Graph, reasons: Mapping[int, str]) -> dict[int, str]:
    """The reasons as the report shows them."""

    def name(match: re.Match[str]) -> str:
        if match[1] == "input":
            return repr(graph.inputs[int(match[2])])
        node = graph.nodes[int(match[2])]
        return f"{node.op_type} {node.name or node.outputs[0]!r}"

    named = {reason: _POSITION.sub(name, reason) for reason in set(reasons.values())}
    return {position: named[reason] for position, reason in reasons.items()}
