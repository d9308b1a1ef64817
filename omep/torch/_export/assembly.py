"""Joins the templates of a graph's nodes into one ONNX model."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import Any

import onnx
import torch
from onnx import helper
from torch import fx

from omep.torch._aten.names import ATEN_DOMAIN
from omep.torch._export.templates import IR_VERSION, element_type, results_of, template_for
from omep.torch._settings import ExportSettings
from omep.torch._values import formula_text, shape_of, value_of


def assemble(graph: fx.Graph, settings: ExportSettings) -> onnx.ModelProto:
    """The model of a prepared graph, in which equal constants and equal nodes stand once."""
    assembler = _Assembler()
    for index, node in enumerate(graph.find_nodes(op="placeholder")):
        assembler.add_input(node, f"input{index}" if settings.rename_inputs else node.name)
    for node in graph.nodes:
        if node.op == "call_function" and node.target is not operator.getitem:
            assembler.add_operator(node, template_for(node, settings))
    for index, node in enumerate(graph.output_node().args[0]):
        assembler.add_output(node, f"output{index}")
    return assembler.finish(settings.opset)


class _Assembler:
    def __init__(self) -> None:
        self._model = onnx.ModelProto(ir_version=IR_VERSION, producer_name="omep")
        self._graph = self._model.graph
        self._graph.name = "main_graph"
        self._names: dict[fx.Node, str] = {}
        #: The names of what was already written, by its content.
        self._written: dict[Hashable, list[str]] = {}
        #: The traced value of each result of a node that is not yet an output.
        self._values: dict[str, Any] = {}
        self._outputs: dict[str, str] = {}
        self._types: dict[Any, int] = {}

    def add_input(self, node: fx.Node, name: str) -> None:
        self._names[node] = name
        self._graph.input.append(self._declaration(name, value_of(node)))

    def add_operator(self, node: fx.Node, template: onnx.GraphProto) -> None:
        sources = zip(template.input, node.all_input_nodes, strict=True)
        names = {"": ""} | {formal.name: self._names[source] for formal, source in sources}
        for tensor in template.initializer:
            names[tensor.name] = self._constant(tensor)
        made: set[str] = set()
        for step in template.node:
            inputs = [names[name] for name in step.input]
            if step.op_type == "Identity":
                names[step.output[0]] = inputs[0]
                continue
            outputs = self._node(step, inputs, names, node.name)
            names.update(zip(step.output, outputs, strict=True))
            made.update(outputs)
        for formal, result in zip(template.output, results_of(node), strict=True):
            name = self._names[result] = names[formal.name]
            if name in made:
                self._values[name] = value_of(result)

    def add_output(self, node: fx.Node, name: str) -> None:
        """Each result needs a buffer of its own, which the caller may write to."""
        source = self._names[node]
        if self._values.pop(source, None) is None:
            self._graph.node.append(helper.make_node("Identity", [source], [name]))
        else:
            self._outputs[source] = name
        self._graph.output.append(self._declaration(name, value_of(node)))

    def finish(self, opset: int) -> onnx.ModelProto:
        self._graph.value_info.extend(self._declaration(*pair) for pair in self._values.items())
        for node in self._graph.node:
            _rename(node, self._outputs)
        self._model.opset_import.add(domain="", version=opset)
        if any(node.domain == ATEN_DOMAIN for node in self._graph.node):
            self._model.opset_import.add(domain=ATEN_DOMAIN, version=1)
        return self._model

    def _constant(self, tensor: onnx.TensorProto) -> str:
        copy = onnx.TensorProto()
        copy.CopyFrom(tensor)
        copy.name = ""
        key = copy.SerializeToString()
        if key not in self._written:
            copy.name = f"constant.{len(self._written)}"
            self._written[key] = [copy.name]
            self._graph.initializer.append(copy)
        return self._written[key][0]

    def _node(
        self, step: onnx.NodeProto, inputs: list[str], names: dict[str, str], stem: str
    ) -> list[str]:
        """The names of the results of this node, or of an equal one before it."""
        copy = onnx.NodeProto(op_type=step.op_type, domain=step.domain, attribute=step.attribute)
        _rename(copy, names)
        copy.input.extend(inputs)
        key = copy.SerializeToString(), tuple(map(bool, step.output))
        if key not in self._written:
            copy.name = f"{stem}.{len(self._written)}"
            copy.output.extend(name and f"{copy.name}.{i}" for i, name in enumerate(step.output))
            self._written[key] = list(copy.output)
            self._graph.node.append(copy)
        return self._written[key]

    def _declaration(self, name: str, value: Any) -> onnx.ValueInfoProto:
        is_tensor = isinstance(value, torch.Tensor)
        kind = value.dtype if is_tensor else type(value)
        if kind not in self._types:
            self._types[kind] = element_type(value)
        sizes = shape_of(value) if is_tensor else []
        shape = [size if isinstance(size, int) else formula_text(size) for size in sizes]
        return helper.make_tensor_value_info(name, self._types[kind], shape)


def _rename(node: onnx.NodeProto, names: dict[str, str]) -> None:
    """Rename a node's values, and those that its subgraphs read from outside."""
    for values in (node.input, node.output):
        if any(name in names for name in values):
            values[:] = [names.get(name, name) for name in values]
    for attribute in node.attribute:
        for inner in attribute.g.node:
            _rename(inner, names)
