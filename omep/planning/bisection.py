"""After a failed compile: find the nodes at fault by halving, and keep the rest compiled."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from omep.compilers.interface import Survey
from omep.partition.placement import (
    Partition,
    keep_quantized_groups_whole,
    partition,
    weighs_costs,
)
from omep.planning.jobs import Failure, Job, PlannedRegion, RegionBuilder

_MOST_ATTEMPTS = 256
_LEAST_BUDGET_SECONDS = 15.0
_LEAST_TIMEOUT_SECONDS = 20.0


@dataclass
class _Search:
    builder: RegionBuilder
    deadline: float
    attempts: int = 0
    pieces: list[PlannedRegion] = field(default_factory=list)
    faults: dict[int, str] = field(default_factory=dict)

    def run(self, failure: Failure) -> None:
        """Depth first, so that a search that is cut short has still named a node."""
        pending = [failure]
        while pending:
            failed = pending.pop()
            if len(failed.nodes) == 1:
                self.faults[failed.nodes[0]] = f"it failed to compile: {failed.words}"
            elif self.attempts >= _MOST_ATTEMPTS or time.monotonic() >= self.deadline:
                reason = (
                    f"its region failed to compile, and the search was cut short: {failed.words}"
                )
                self.faults.update(dict.fromkeys(failed.nodes, reason))
            else:
                pending += reversed(self._halve(failed.nodes, len(failure.nodes)))

    def _halve(self, nodes: tuple[int, ...], whole: int) -> list[Failure]:
        # A stretch of a convex region's topological order is convex too.
        halves = [nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]]
        jobs = []
        for half in halves:
            if self.builder.links.boundary(half)[1]:
                jobs.append(Job(half, self.timeout(len(half) / whole)))
            else:
                self.faults.update(dict.fromkeys(half, "nothing uses its result"))
        self.attempts += len(jobs)
        results = self.builder.build(jobs, "looking for the node at fault in")
        self.pieces += [result for result in results if isinstance(result, PlannedRegion)]
        return [result for result in results if isinstance(result, Failure)]

    def timeout(self, share: float) -> float:
        """Smaller pieces get less time, or one hanging node would cost a time-out a halving."""
        limit = self.builder.options.compile_timeout
        left = max(self.deadline - time.monotonic(), _LEAST_TIMEOUT_SECONDS)
        return min(limit, left, max(limit * share, _LEAST_TIMEOUT_SECONDS))


def recover(
    builder: RegionBuilder,
    survey: Survey,
    first: Partition,
    results: Sequence[PlannedRegion | Failure],
) -> tuple[list[PlannedRegion], dict[int, str]]:
    """The regions that do compile, and the reason for every other node."""
    links, options = builder.links, builder.options
    failures = [result for result in results if isinstance(result, Failure)]
    slowest = max(failure.seconds for failure in failures)
    budget = max(_LEAST_BUDGET_SECONDS, min(3 * options.compile_timeout, 60 + 20 * slowest))
    search = _Search(builder, time.monotonic() + budget)
    for failure in failures:
        search.run(failure)

    if search.faults:
        second = partition(links, survey, options, search.faults)
        jobs = [Job(nodes, search.timeout(1)) for nodes in second.regions]
        rebuilt = [result for result in builder.build(jobs) if isinstance(result, PlannedRegion)]
        if len(rebuilt) == len(jobs):
            return rebuilt, second.refusals

    left = first.refusals | search.faults
    if weighs_costs(survey, options):
        # The pieces around a fault were never weighed, and may cut ORT's patterns.
        for failure in failures:
            if not search.faults.keys().isdisjoint(failure.nodes):
                reason = f"its region failed to compile: {failure.words}"
                left = dict.fromkeys(failure.nodes, reason) | left
    built = [result for result in results if isinstance(result, PlannedRegion)] + search.pieces
    by_nodes = {region.nodes: region for region in built if region.nodes[0] not in left}
    final = keep_quantized_groups_whole(links, Partition(sorted(by_nodes), left))
    return [by_nodes[nodes] for nodes in final.regions], final.refusals
