"""The facts behind ``omep explain``: the partition's outline, and each part's time."""

from __future__ import annotations

import graphlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from omep.analysis.models import Model
from omep.analysis.profiling import ProfiledNode, profile
from omep.graph.links import Links
from omep.graph.model import Array
from omep.options import PROVIDER_NAME
from omep.planning.planner import Plan, watching_plans
from omep.report import NodeReport, RegionReport, Report

_MADE_BY_ORT = "ORT made it by fusing or re-laying-out nodes that were left to it"


@dataclass(frozen=True)
class Block:
    """A region, or the nodes that ORT runs between regions."""

    compiled: bool
    nodes: tuple[NodeReport, ...]


@dataclass(frozen=True)
class Outline:
    """One graph's blocks in the order they run, and how many tensors pass between them."""

    outputs: tuple[str, ...]
    blocks: list[Block]
    edges: dict[tuple[int, int], int]


@dataclass(frozen=True)
class TimedNode:
    node: NodeReport
    #: ``None`` if the node did not run under its own name: ORT fused it, or it is in a dead branch.
    seconds: float | None


@dataclass(frozen=True)
class Explanation:
    report: Report
    outlines: list[Outline]
    #: Seconds by op type in stock ORT; with omep, by region and by the op types left.
    ort_times: dict[str, float]
    omep_times: dict[str, float]
    #: Slowest first.
    left_on_ort: list[TimedNode]


def outline(plan: Plan) -> Outline:
    links, report = Links(plan.graph), plan.report()
    # A region is one unit, under its first node; each node left on ORT is a unit by itself.
    units = list(range(len(plan.graph.nodes)))
    described = dict(zip(sorted(plan.refusals), report.left_on_ort, strict=True))
    for region, told in zip(plan.regions, report.regions, strict=True):
        described.update(zip(region.nodes, told.nodes, strict=True))
        for index in region.nodes:
            units[index] = region.nodes[0]
    before: dict[int, set[int]] = {unit: set() for unit in units}
    for index, unit in enumerate(units):
        before[unit].update({units[producer] for producer in links.before[index]} - {unit})
    levels: dict[int, int] = {}
    for unit in graphlib.TopologicalSorter(before).static_order():
        earliest = max((levels[other] for other in before[unit]), default=0)
        # ORT's levels are even, and regions' odd.
        levels[unit] = earliest + earliest % 2 + (unit not in plan.refusals)
    places = [(levels[unit], -1 if unit in plan.refusals else unit) for unit in units]
    numbers = {place: number for number, place in enumerate(sorted(set(places)))}
    members = defaultdict(list)
    for index, place in enumerate(places):
        members[place].append(described[index])
    edges = Counter(
        (numbers[places[producer]], numbers[place])
        for name, producer in links.producer.items()
        for place in {places[reader] for reader in links.readers.get(name, ())} - {places[producer]}
    )
    blocks = [Block(place[1] >= 0, tuple(members[place])) for place in numbers]
    return Outline(plan.graph.outputs, blocks, dict(edges))


def region_label(number: int, region: RegionReport) -> str:
    return f"region {number} ({region.compiler})"


def explain(model: Model, options: Mapping[str, Any], feeds: Mapping[str, Array]) -> Explanation:
    outlines: dict[object, Outline] = {}

    def watch(plan: Plan) -> None:
        # A graph is offered again after its functions are inlined, with its regions already fused.
        drawn = outline(plan)
        key = plan.graph.inputs, plan.graph.outputs
        if drawn.blocks and (plan.regions or key not in outlines):
            outlines[key] = drawn

    _, stock = profile(model.on_ort, feeds)
    with watching_plans(watch):
        session, kernels = profile(lambda settings: model.on_omep(options, settings), feeds)
    report = session.report()
    labels = {r.name: region_label(number, r) for number, r in enumerate(report.regions)}
    on_ort = [kernel for kernel in kernels if kernel.provider != PROVIDER_NAME]
    return Explanation(
        report,
        list(reversed(outlines.values())),
        _totals(stock, {}),
        _totals(kernels, labels),
        _ranked(report.left_on_ort, on_ort),
    )


def _totals(kernels: Sequence[ProfiledNode], labels: Mapping[str, str]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for kernel in kernels:
        totals[labels.get(kernel.name, kernel.op_type)] += kernel.seconds
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def _ranked(left: Sequence[NodeReport], kernels: Sequence[ProfiledNode]) -> list[TimedNode]:
    by_name = {kernel.name: kernel for kernel in kernels}
    timed = [TimedNode(n, by_name.pop(n.name).seconds if n.name in by_name else None) for n in left]
    # What ORT fuses, re-lays-out or finds unnamed, it names anew: the op type still tells.
    untimed = defaultdict(list)
    for position, one in reversed(list(enumerate(timed))):
        if one.seconds is None:
            untimed[one.node.op_type].append(position)
    for kernel in by_name.values():
        candidates = untimed[kernel.op_type.removeprefix("Fused")]
        reason = _MADE_BY_ORT
        if candidates:
            position = candidates.pop()
            reason = timed[position].node.reason
            timed[position] = TimedNode(
                NodeReport(kernel.name, kernel.op_type, reason), kernel.seconds
            )
        else:
            timed.append(TimedNode(NodeReport(kernel.name, kernel.op_type, reason), kernel.seconds))
    return sorted(timed, key=lambda one: 1.0 if one.seconds is None else -one.seconds)
