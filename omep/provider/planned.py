"""Turns the planner's regions into claims."""

from __future__ import annotations

from dataclasses import replace

from omep.graph.model import Graph
from omep.options import Options
from omep.planning import planner
from omep.planning.jobs import PlannedRegion
from omep.provider.claims import Claim, Claims, ports
from omep.provider.creation import Creation
from omep.provider.graph_reader import Offer
from omep.provider.regions import Region

#: No compiler knows this domain, so none takes a node that is shown to it there.
_TAKEN_DOMAIN = "omep.taken"


def claim_planned(
    offer: Offer, claims: Claims, options: Options, creation: Creation
) -> tuple[planner.Plan, list[Claim]]:
    """Plan the graph, and make a claim that is ready to run for each region of the plan."""
    depth, defer = int(bool(offer.scope)), creation.may_defer
    plan = planner.plan_graph(_without_taken_nodes(offer), options, depth=depth, defer=defer)
    if plan.request:
        creation.requests.append(plan.request)
    report = plan.report()
    creation.report.notes += report.notes
    made = []
    for planned, region_report in zip(plan.regions, report.regions, strict=True):
        graph = planned.graph
        inputs, outputs = ports(graph, graph.inputs), ports(graph, graph.outputs)
        made.append(claim := claims.add(offer, planned.nodes, inputs, outputs, region_report))
        claim.reads_constants = creation.replaces_any(graph.inputs)
        _load(claim.region, planned, creation)
        if options.verify:
            _verify(claim.region, planned, options, creation)
    return plan, made


def _load(region: Region, planned: PlannedRegion, creation: Creation) -> None:
    assert planned.library is not None
    constants = list(planned.graph.constants.values())
    region.prepare(planned.library, [constants[i] for i in planned.manifest.weights])
    creation.copied_bytes += sum(constant.nbytes for constant in constants)
    if planned.host_call is not None:
        region.run_in_python(planned.host_call)


def _verify(region: Region, planned: PlannedRegion, options: Options, creation: Creation) -> None:
    from omep.provider.verification import Verifier, is_random

    report, address = creation.report, region.address
    if is_random(planned.graph):
        report.notes.append("verify skips a region that has a random operator.")
        return
    verifier = Verifier(
        planned.graph,
        planned.host_call,
        runs=options.verify,
        precision=options.precision,
        zeroes_padding=planned.manifest.details.get("padding") == "zeroed",
        threads=creation.pool_size,
        config=creation.config,
        on_pass=(lambda: None) if planned.host_call else region.way_to_run_natively(),
        on_mismatch=lambda reason: report.give_back(address, reason),
    )
    region.run_in_python(verifier)


def _without_taken_nodes(offer: Offer) -> Graph:
    if not any(handle.owner for handle in offer.handles):
        return offer.graph
    nodes = [
        replace(node, domain=_TAKEN_DOMAIN, attributes={}) if handle.owner else node
        for node, handle in zip(offer.graph.nodes, offer.handles, strict=True)
    ]
    opsets = {**offer.graph.opsets, _TAKEN_DOMAIN: 1}
    return replace(offer.graph, nodes=tuple(nodes), opsets=opsets)
