"""From a graph to a verdict on each node, and from a region to C."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.equalities import equal_input_sizes, settled_broadcasts
from omep.compilers.embedded.ir.printer import format_program
from omep.compilers.embedded.ir.steps import Program
from omep.compilers.embedded.lowering import GraphLowering, lower_graph
from omep.compilers.embedded.passes import PASSES
from omep.compilers.embedded.render.library import Source, render_library
from omep.compilers.embedded.rewrites import ENABLING, REWRITES, Rewrite
from omep.compilers.embedded.target import Target
from omep.compilers.interface import Survey
from omep.errors import CompileError
from omep.graph import symbolic as sym
from omep.graph.inference import ShapeInference
from omep.graph.model import DType, Graph, Node, TensorType

#: ORT has few kernels for bfloat16, so leaving it such a node for speed would fail the session.
_BFLOAT16_GAIN = 1e9
_ORT_RUNS_IN_BFLOAT16 = frozenset(
    {"Cast", "Concat", "Gather", "Identity", "Reshape", "Shape", "Slice", "Transpose", "Unsqueeze"}
)


def survey(graph: Graph, target: Target) -> Survey:
    """Lowers the whole graph, and throws the result away."""
    numbered = tuple(replace(node, origin=position) for position, node in enumerate(graph.nodes))
    rewritten = _rewritten(replace(graph, nodes=numbered), ENABLING, target)
    lowering = GraphLowering(rewritten, Builder(target))
    inference = ShapeInference(rewritten, lambda body: survey(body, target).types)
    refusals: dict[int, str] = {}
    gains = {
        node.origin: _BFLOAT16_GAIN if _lacks_kernel(graph, node) else 0.0 for node in numbered
    }
    large_gains = dict(gains)
    found: dict[str, TensorType] = {}
    for node in rewritten.nodes:
        try:
            lowering.lower(node)
        except UnsupportedError as reason:
            refusals.setdefault(node.origin, str(reason))
            found |= lowering.decline(node, inference)
        else:
            gains[node.origin] += lowering.builder.gain
            large_gains[node.origin] += lowering.large_gain
            found |= {name: lowering.type_of(name) for name in node.outputs if name}
    made = (name for node in graph.nodes for name in node.outputs if name in found)
    types = {n: replace(found[n], dtype=graph.types.get(n, found[n]).dtype) for n in made}
    counts = {name: sym.hint(tensor.count) for name, tensor in lowering.values.items()}
    gains = {i: gains[i] for i in gains.keys() - refusals}
    return Survey(refusals, types, gains, counts, large_gains, lowering.unstored)


def _lacks_kernel(graph: Graph, node: Node) -> bool:
    dtypes = (graph.types[name].dtype for name in node.inputs if name in graph.types)
    return node.op_type not in _ORT_RUNS_IN_BFLOAT16 and DType.BFLOAT16 in dtypes


def _rewritten(graph: Graph, rewrites: Iterable[Rewrite], target: Target) -> Graph:
    for rewrite in rewrites:
        graph = rewrite(graph, target)
    return graph


def stages(region: Graph, target: Target) -> Iterator[tuple[str, Program]]:
    """The program as it is lowered, and after each pass. The next pass changes it in place."""
    region = _rewritten(region, REWRITES, target)
    lowering = lower_graph(region, target)
    builder = lowering.builder
    if equal_sizes := equal_input_sizes(builder.steps, lowering.dynamic_sizes, builder.divisors):
        # With more known, a node may turn out unable ever to run. Its check then says so.
        with contextlib.suppress(CompileError):
            lowering = lower_graph(region, target, equal_sizes)
    if settled := settled_broadcasts(lowering.builder.steps, lowering.builder.divisors):
        with contextlib.suppress(CompileError):
            lowering = lower_graph(region, target, equal_sizes, settled)
    program = lowering.program()
    yield "lowering", program
    for run_pass in PASSES:
        run_pass(program, target)
        yield run_pass.__name__, program


def generate(region: Graph, target: Target, ir_folder: Path | None = None) -> Source:
    """With a folder, it also prints each stage there."""
    for number, (name, program) in enumerate(stages(region, target)):
        if ir_folder:
            (ir_folder / f"{number:02}-{name}.ir").write_text(format_program(program), "utf-8")
    return render_library(program, target.lanes)
