"""Convex regions in near-linear time.

Every node gets a phase that is no earlier than its producers': odd if it is compiled, even if ORT
runs it. No path can leave a phase and come back to it, so the nodes of an odd phase are convex,
and the regions have no cycle between them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable

from omep.graph.links import Links


class DisjointSets:
    def __init__(self) -> None:
        self._parents: dict[int, int] = {}

    def find(self, item: int) -> int:
        parents = self._parents
        while (parent := parents.setdefault(item, item)) != item:
            parents[item] = parents[parent]
            item = parents[item]
        return item

    def join(self, first: int, second: int) -> None:
        self._parents[self.find(first)] = self.find(second)

    def sets(self, items: Iterable[int]) -> list[list[int]]:
        members = defaultdict(list)
        for item in items:
            members[self.find(item)].append(item)
        return list(members.values())


def assign_phases(links: Links, left: Container[int]) -> list[int]:
    """As few phases as the nodes ``left`` on ORT allow."""
    phases: list[int] = []
    for index, producers in enumerate(links.before):
        earliest = max((phases[producer] for producer in producers), default=0)
        parity = 0 if index in left else 1
        phases.append(earliest + (earliest + parity) % 2)
    for index in reversed(range(len(phases))):
        if phases[index] % 2 and links.op_type(index) == "DequantizeLinear":
            _sink(links, phases, [index])
    # What only prepares a later region's input, such as a mask, belongs in that region.
    for stretch in sorted(stretches(links, phases), key=lambda nodes: -phases[nodes[0]]):
        _sink(links, phases, stretch)
    return phases


def _sink(links: Links, phases: list[int], nodes: list[int]) -> None:
    inside = set(nodes)
    readers = (reader for index in nodes for reader in links.after[index] if reader not in inside)
    latest = min((phases[reader] for reader in readers), default=0)
    if latest % 2:
        for index in nodes:
            phases[index] = latest


def stretches(links: Links, phases: list[int]) -> list[list[int]]:
    """The connected parts of each region. Any of them can be left out without harm to the rest."""
    compiled = [index for index, phase in enumerate(phases) if phase % 2]
    connected = DisjointSets()
    for index in compiled:
        for producer in links.before[index]:
            if phases[producer] == phases[index]:
                connected.join(index, producer)
    return connected.sets(compiled)


def regions(phases: list[int]) -> list[tuple[int, ...]]:
    members = defaultdict(list)
    for index, phase in enumerate(phases):
        if phase % 2:
            members[phase].append(index)
    return [tuple(members[phase]) for phase in sorted(members)]
