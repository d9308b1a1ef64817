"""Which nodes are compiled, in which regions, and why the rest are not."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from omep.compilers.interface import Survey
from omep.graph.links import Links
from omep.options import Options
from omep.partition import patterns
from omep.partition.costs import FOR_SPEED, cut_would_round, for_speed, net_gain
from omep.partition.lost_ranks import lost_ranks
from omep.partition.patterns import Group
from omep.partition.regions import assign_phases, regions, stretches

#: Leaving nodes out changes the regions, which may leave out more. This bounds the rounds.
_PATIENT_ROUNDS = 6
_QUANTIZED = "its DequantizeLinear, operator and QuantizeLinear group cannot be compiled whole"
_NO_GAIN = for_speed("too little to gain over ORT here")
_SLOWER = for_speed("ORT's kernel should be faster")
_UNUSED = "nothing uses its result"


@dataclass(frozen=True)
class Partition:
    #: Positions, ascending. Each region is convex, and no cycle runs through several.
    regions: list[tuple[int, ...]]
    #: Every other node, with its reason.
    refusals: dict[int, str]


def weighs_costs(survey: Survey, options: Options) -> bool:
    return options.placement == "auto" and survey.gains is not None


def partition(
    links: Links, survey: Survey, options: Options, faults: Mapping[int, str] | None = None
) -> Partition:
    """``faults`` are nodes that the compiler accepted and then failed on."""
    left = {**survey.refusals, **lost_ranks(links.graph, survey), **(faults or {})}
    for index, node in enumerate(links.graph.nodes):
        if node.op_type in options.exclude_ops:
            left[index] = "exclude_ops names it"
    weigh = weighs_costs(survey, options)
    quantized = patterns.quantized_groups(links)
    fused = [*patterns.fused_groups(links), *patterns.quantized_networks(links)] if weigh else []
    rounds = 0
    while True:
        rounds += 1
        _leave_whole_patterns(links, left, quantized, fused, weigh)
        phases = assign_phases(links, left)
        dropped = dict.fromkeys(_split_nodes(quantized, phases), _QUANTIZED)
        for stretch in stretches(links, phases):
            if not links.boundary(stretch)[1]:
                dropped.update(dict.fromkeys(stretch, _UNUSED))
            elif weigh and net_gain(links, stretch, survey) <= 0:
                dropped.update(_losers(links, stretch, survey, first_try=rounds == 1))
        if not dropped:
            return Partition(regions(phases), dict(sorted(left.items())))
        left = dropped | left
        if rounds == _PATIENT_ROUNDS:
            for group in (*quantized, *fused):
                for index in group.nodes:
                    left.setdefault(index, _NO_GAIN if weigh else _QUANTIZED)
        elif rounds == 2 * _PATIENT_ROUNDS:
            return Partition([], dict.fromkeys(range(len(phases)), _NO_GAIN) | left)


def _leave_whole_patterns(
    links: Links, left: dict[int, str], quantized: list[Group], fused: list[Group], weigh: bool
) -> None:
    for _ in range(_PATIENT_ROUNDS):
        count = len(left)
        for number, group in enumerate((*quantized, *fused)):
            anchors = group.nodes if group.anchors is None else group.anchors
            cause = next((index for index in anchors if index in left), None)
            if cause is None:
                continue
            is_choice = number >= len(quantized) or left[cause].startswith(FOR_SPEED)
            reason = f"ORT runs it with the {links.op_type(cause)} left there, as {group.name}"
            for index in group.nodes:
                left.setdefault(index, for_speed(reason) if is_choice else reason)
        if weigh:
            left.update(patterns.blocked_layout_followers(links, left))
        if len(left) == count:
            return


def _split_nodes(groups: Iterable[Group], places: Sequence[int]) -> list[int]:
    """The compiled nodes of the groups that lie in several places. Even places are ORT's."""
    split = (group for group in groups if len({places[index] for index in group.nodes}) > 1)
    return [index for group in split for index in group.nodes if places[index] % 2]


def _losers(links: Links, stretch: list[int], survey: Survey, first_try: bool) -> dict[int, str]:
    """Without its slow nodes, the rest of a losing stretch may still win."""
    slow = [index for index in stretch if min(survey.gains_at_sizes([index])) < 0]
    if any(links.op_type(index) == "Conv" for index in slow):
        # Each convolution's gain counts on the others to share its layout.
        slow += (index for index in stretch if links.op_type(index) == "Conv")
    results = (name for index in slow for name in links.graph.nodes[index].outputs)
    if slow and first_try and not cut_would_round(links, results, survey):
        return dict.fromkeys(slow, _SLOWER)
    return dict.fromkeys(stretch, _NO_GAIN)


def keep_quantized_groups_whole(links: Links, proposal: Partition) -> Partition:
    """Drop the regions that hold only part of such a group, as splitting a region may make."""
    groups = patterns.quantized_groups(links)
    kept, left = proposal.regions, dict(proposal.refusals)
    while True:
        places = [0] * len(links.before)
        for number, region in enumerate(kept):
            for index in region:
                places[index] = 2 * number + 1
        split = set(_split_nodes(groups, places))
        if not split:
            return Partition(kept, left)
        left.update({i: _QUANTIZED for r in kept if not split.isdisjoint(r) for i in r})
        kept = [region for region in kept if split.isdisjoint(region)]
