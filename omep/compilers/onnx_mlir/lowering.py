"""From a graph to what onnx-mlir can take of it, and from a region to its stages."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass

from omep.compilers.interface import UNKNOWN_RANK, Survey
from omep.compilers.onnx_mlir import operators  # noqa: F401  (fills the table)
from omep.compilers.onnx_mlir.calls.channels_last import convert_channels_last
from omep.compilers.onnx_mlir.calls.patterns import MEASURES
from omep.compilers.onnx_mlir.calls.staging import CallStager
from omep.compilers.onnx_mlir.guard import RefusalError
from omep.compilers.onnx_mlir.opsets import TARGET_OPSET, convert
from omep.compilers.onnx_mlir.program import (
    CALL_DOMAIN,
    GIVEN,
    StagedNode,
    StagedProgram,
    StagedValue,
)
from omep.compilers.onnx_mlir.site import ANY, Site, refuse_if
from omep.graph.inference import ShapeInference
from omep.graph.links import values_read
from omep.graph.model import Graph, Node, TensorType


@dataclass(frozen=True)
class Stage:
    """One model for onnx-mlir. It has no outputs if the region needs nothing of it."""

    graph: Graph
    inputs: tuple[StagedValue, ...]
    outputs: tuple[StagedValue, ...]
    #: Those of the inputs that the guard makes.
    blanks: tuple[StagedValue, ...]


@dataclass(frozen=True)
class LoweredRegion:
    program: StagedProgram
    stages: tuple[Stage, ...]
    inputs: tuple[StagedValue, ...]
    outputs: tuple[StagedValue, ...]


class _Stager:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.program = StagedProgram()
        self.values: dict[str, StagedValue] = {}
        #: Types for the results of refused nodes, where they are sharper than the graph's.
        self.inferred: dict[str, TensorType] = {}
        self._inference = ShapeInference(graph, lambda body: survey(body).types)

    def value(self, name: str) -> StagedValue:
        if name not in self.values:
            known = self.inferred.get(name) or self.graph.types.get(name)
            if known and known.dtype not in ANY:
                raise RefusalError(f"onnx-mlir does not support {known.dtype.label} on every CPU")
            if name in self.graph.constants:
                self.values[name] = self.program.constant(self.graph.constants[name])
            elif known is None:
                raise RefusalError("an input is no tensor of a type that onnx-mlir supports")
            else:
                refuse_if(known.shape is None, UNKNOWN_RANK)
                self.values[name] = self.program.given(known)
        return self.values[name]

    def pass_over(self, node: Node) -> None:
        """Without ranks for its results, nothing after a refused node could be taken."""
        given = {
            name: self.program.type_of(self.values[name])
            for name in values_read(node)
            if name in self.values
        }
        for name in set(values_read(node)).difference(given):
            if known := self.inferred.get(name) or self.graph.types.get(name):
                given[name] = known
        self.inferred.update(self._inference.results(node, given))

    def read(self, node: Node, hidden: Container[str] = ()) -> None:
        """``hidden`` values are not to be computed for the sake of their shapes."""
        refuse_if(node.domain, f"onnx-mlir does not support the domain {node.domain}")
        has_bodies = any(isinstance(value, Graph) for value in node.attributes.values())
        refuse_if(has_bodies, "ORT runs control flow; its bodies are compiled on their own")
        inputs = [self.value(name) if name else None for name in node.inputs]
        wanted = tuple(bool(name) for name in node.outputs)
        self.program.guard.subject = node.op_type
        site = Site(self.program, node.op_type, inputs, dict(node.attributes), wanted)
        if node.op_type in MEASURES and (node.inputs[0] in hidden or site[0].channels_last):
            site[0] = self.program.blank(site[0].dtype, site[0].shape)
        image = convert_channels_last(site, self.graph.opsets[""])
        results = [image] if image else convert(site, self.graph.opsets[""])
        for name, result in zip(node.outputs, results, strict=False):
            if name and result is not None:
                self.values[name] = result


def survey(graph: Graph) -> Survey:
    reader, refusals, types = _Stager(graph), {}, {}
    for position, node in enumerate(graph.nodes):
        known = reader.program.guard.equalities
        try:
            reader.read(node)
        except RefusalError as refusal:
            reader.program.guard.equalities = known
            reader.pass_over(node)
            refusals[position] = str(refusal)
    for position, node in enumerate(graph.nodes):
        if position not in refusals:
            for name in reader.values.keys() & node.outputs:
                types[name] = reader.program.type_of(reader.values[name])
    return Survey(refusals, reader.inferred | types)


def lower(region: Graph, has_kernels: Callable[[Graph], bool] | None = None) -> LoweredRegion:
    """Raises ``RefusalError`` for a node that the survey would refuse.

    Heavy operators become calls where ``has_kernels`` says that omep's kernels can run them.
    """
    reader = _Stager(region)
    program = reader.program
    inputs = tuple(reader.value(name) for name in region.inputs)
    calls = has_kernels and CallStager(region, program, reader.values, has_kernels)
    for position, node in enumerate(region.nodes):
        reader.read(node, calls.hidden if calls else ())
        if calls:
            calls.after(position)
    outputs = []
    for value in map(reader.value, region.outputs):
        # Even a value that passes through untouched, so that a region always has a library.
        if value.constant is not None or value.stage == GIVEN:
            value = Site(program, "Identity", [value]).output(value.shape)
        program.slot(value)
        outputs.append(value)
    # Backwards, so that each stage knows what the later ones need.
    stages = [_stage(program, stage) for stage in reversed(range(program.stage + 1))]
    return LoweredRegion(program, tuple(reversed(stages)), inputs, tuple(outputs))


def _stage(program: StagedProgram, stage: int) -> Stage:
    outputs = tuple(value for value in program.slots if value.stage == stage)
    guard = program.guard
    guard.rewind(stage)
    needed, steps = set(outputs), list[StagedNode]()
    for step in reversed(program.steps):
        if step.stage == stage and needed.intersection(step.outputs):
            steps.append(step)
            needed.update(value for value in step.inputs if value and value.constant is None)
    steps.reverse()
    read = dict.fromkeys(value for step in steps for value in step.inputs if value)
    constants = {f"c{v.name}": v.constant for v in read if v.constant is not None}
    inputs = tuple(value for value in read if value.constant is None and value.stage != stage)
    for value in inputs:
        program.slot(value)
    blanks = tuple(value for value in program.blanks.values() if value in read)
    foreseen = [
        -1 if axis in value.measured_axes else size
        for value in (*outputs, *blanks)
        for axis, size in enumerate(value.shape)
    ]
    for index, text in enumerate(map(guard.text, foreseen)):
        guard.stages[stage].append(f"result->shapes[{index}] = {text};")
    made = [value for step in steps for value in step.outputs if value]
    types = {value.name: program.type_of(value) for value in made}
    names = [tuple(value.name for value in values) for values in (inputs, outputs)]
    # onnx-mlir takes sizes of one name to be equal.
    types.update(zip(names[0], program.declared_types(inputs), strict=True))
    opsets = {"": TARGET_OPSET} | ({CALL_DOMAIN: 1} if program.context in read else {})
    graph = Graph(tuple(map(_node, steps)), names[0], names[1], types, constants, opsets)
    return Stage(graph, inputs, outputs, blanks)


def _node(step: StagedNode) -> Node:
    inputs = [
        "" if v is None else v.name if v.constant is None else f"c{v.name}" for v in step.inputs
    ]
    while inputs and not inputs[-1]:
        inputs.pop()
    outputs = tuple("" if value is None else value.name for value in step.outputs)
    return Node(step.op_type, tuple(inputs), outputs, step.attributes, step.domain)
