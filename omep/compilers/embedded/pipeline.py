"""From a graph to a verdict on each node, and from a region to C."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.equalities import equal_input_sizes
from omep.compilers.embedded.ir.steps import Check
from omep.compilers.embedded.lowering import GraphLowering
from omep.compilers.embedded.passes import PASSES
from omep.compilers.embedded.render.library import Source, render_library
from omep.compilers.embedded.target import Target
from omep.compilers.interface import Survey
from omep.errors import CompileError
from omep.graph.model import Graph, TensorType
from omep.graph.symbolic import Size


def survey(graph: Graph, target: Target) -> Survey:
    """Lowers the whole graph, and throws the result away."""
    builder = Builder(target)
    lowering = GraphLowering(graph, builder)
    refusals, gains = {}, {}
    types: dict[str, TensorType] = {}
    for position, node in enumerate(graph.nodes):
        try:
            lowering.lower(node)
        except UnsupportedError as reason:
            refusals[position] = str(reason)
            types |= lowering.decline(node)
        else:
            gains[position] = builder.gain
            types |= {name: lowering.type_of(name) for name in node.outputs if name}
    return Survey(refusals, types, gains)


def _lowered(region: Graph, target: Target, equal_sizes: Mapping[Size, Check]) -> GraphLowering:
    lowering = GraphLowering(region, Builder(target), equal_sizes)
    for node in region.nodes:
        try:
            lowering.lower(node)
        except UnsupportedError as reason:
            raise CompileError(f"{node.op_type}: {reason}") from None
    return lowering


def generate(region: Graph, target: Target) -> Source:
    lowering = _lowered(region, target, {})
    builder = lowering.builder
    if equal_sizes := equal_input_sizes(builder.steps, lowering.dynamic_sizes, builder.divisors):
        # With more known, a node may turn out unable ever to run. Its check then says so.
        with contextlib.suppress(CompileError):
            lowering = _lowered(region, target, equal_sizes)
    program = lowering.program()
    for run_pass in PASSES:
        run_pass(program, target)
    return render_library(program, target.lanes)
