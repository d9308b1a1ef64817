"""From a graph to a verdict on each node, and from a region to C."""

from __future__ import annotations

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.lowering import GraphLowering
from omep.compilers.embedded.passes import PASSES
from omep.compilers.embedded.render.library import Source, render_library
from omep.compilers.embedded.target import Target
from omep.compilers.interface import Survey
from omep.errors import CompileError
from omep.graph.model import Graph, TensorType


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


def generate(region: Graph, target: Target) -> Source:
    lowering = GraphLowering(region, Builder(target))
    for node in region.nodes:
        try:
            lowering.lower(node)
        except UnsupportedError as reason:
            raise CompileError(f"{node.op_type}: {reason}") from None
    program = lowering.program()
    for run_pass in PASSES:
        run_pass(program, target)
    return render_library(program, target.lanes)
