"""Rewrites a model's ATen nodes as nodes that stock ONNX Runtime can load.

It has no schema for ATen. EPContext has one that takes any inputs and outputs, and it has no
kernel, so nothing can fold or inline the node before the provider claims it.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
import onnx_ir as ir
import torch
from google.protobuf.message import DecodeError

from omep.errors import OmepError
from omep.graph.model import DType
from omep.torch._aten.calls import AtenCall
from omep.torch._aten.names import ATEN_DOMAIN, CARRIER_DOMAIN, CARRIER_SOURCE, CARRIER_TYPE

#: Stands for a dynamic size when an operator is asked for the types of its results.
_ANY_SIZE = 8


def with_loadable_aten_nodes(source: Path | bytes) -> bytes | None:
    """``None`` if the model has no ATen node, or is for ONNX Runtime to reject."""
    try:
        model = onnx.load_from_string(source.read_bytes() if isinstance(source, Path) else source)
    except DecodeError:
        return None
    if any(_is_aten(node) for body in model.functions for node in _nodes(body)):
        model = onnx.inliner.inline_local_functions(model)
    if not any(map(_is_aten, _nodes(model.graph))):
        return None
    for domain in (ATEN_DOMAIN, CARRIER_DOMAIN):
        if all(opset.domain != domain for opset in model.opset_import):
            model.opset_import.add(domain=domain, version=1)
    for node in filter(_is_aten, _nodes(model.graph)):
        AtenCall(*_description(node)).check_inputs([bool(name) for name in node.input])
    model = _with_result_types(model)
    for index, node in enumerate(filter(_is_aten, _nodes(model.graph))):
        _make_carrier(node, index)
    if isinstance(source, Path):
        onnx.load_external_data_for_model(model, str(source.parent))
    content: bytes = model.SerializeToString()
    return content


def _is_aten(node: onnx.NodeProto) -> bool:
    return (node.domain, node.op_type) == (ATEN_DOMAIN, "ATen")


def _graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from _graphs(attribute.g)


def _nodes(graph: Any) -> Iterator[onnx.NodeProto]:
    return (node for body in _graphs(graph) for node in body.node)


def _description(node: onnx.NodeProto) -> tuple[str, str, dict[str, Any]]:
    attributes = {}
    for attribute in node.attribute:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, bytes):
            attributes[attribute.name] = value.decode(errors="replace")
        elif attribute.type in (attribute.INT, attribute.INTS, attribute.FLOAT, attribute.FLOATS):
            attributes[attribute.name] = value
    name, overload = attributes.pop("operator", None), attributes.pop("overload_name", "")
    if not isinstance(name, str):
        raise OmepError(f"The ATen node {node.name!r} has no 'operator' attribute.")
    return name, str(overload), attributes


def _make_carrier(node: onnx.NodeProto, index: int) -> None:
    attributes: dict[str, Any] = {
        "source": CARRIER_SOURCE,
        "notes": json.dumps(_description(node)),
        "main_context": 0,
        # Distinct, so that two draws of random numbers are never merged.
        "partition_name": f"aten_{index}",
    }
    node.domain, node.op_type = CARRIER_DOMAIN, CARRIER_TYPE
    del node.attribute[:]
    node.attribute.extend(onnx.helper.make_attribute(*pair) for pair in attributes.items())


def _with_result_types(model: onnx.ModelProto) -> onnx.ModelProto:
    """Declare the element type of each result that lacks one: ONNX Runtime cannot infer it."""
    if not _untyped(model, _types(model)):
        return model
    sorter = ir.from_proto(model)
    sorter.graph.sort()
    model = ir.to_proto(sorter)
    while True:
        inferred = onnx.shape_inference.infer_shapes(model)
        types, constants = _types(inferred), _small_constants(model)
        waiting = _untyped(model, types)
        ready = [pair for pair in waiting if all(n in types for n in pair[1].input if n)]
        if not waiting:
            return model
        if not ready:
            name = waiting[0][1].output[0]
            raise OmepError(f"The type of {name!r}, an ATen node's result, must be in value_info.")
        for graph, node in ready:
            results = _result_types(node, types, constants)
            for name, declared in zip(node.output, results, strict=True):
                if name and name not in types:
                    _declare(graph, name, declared)


def _declare(graph: onnx.GraphProto, name: str, declared: onnx.TypeProto) -> None:
    known = [value for value in (*graph.output, *graph.value_info) if value.name == name]
    for value in known or [graph.value_info.add(name=name)]:
        value.type.CopyFrom(declared)


def _untyped(model: onnx.ModelProto, types: Mapping[str, Any]) -> list[tuple[Any, onnx.NodeProto]]:
    return [
        (graph, node)
        for graph in _graphs(model.graph)
        for node in filter(_is_aten, graph.node)
        if any(name and name not in types for name in node.output)
    ]


def _types(model: onnx.ModelProto) -> dict[str, Any]:
    types = {}
    for graph in _graphs(model.graph):
        for tensor in graph.initializer:
            declared = onnx.helper.make_tensor_type_proto(tensor.data_type, list(tensor.dims))
            types[tensor.name] = declared.tensor_type
        for value in (*graph.input, *graph.value_info, *graph.output):
            if value.type.tensor_type.elem_type:
                types[value.name] = value.type.tensor_type
    return types


def _small_constants(model: onnx.ModelProto) -> dict[str, Any]:
    tensors = {t.name: t for graph in _graphs(model.graph) for t in graph.initializer}
    constants = {}
    for node in _nodes(model.graph):
        if node.op_type == "Constant" and len(node.attribute) == len(node.output) == 1:
            value = onnx.helper.get_attribute_value(node.attribute[0])
            if isinstance(value, onnx.TensorProto):
                tensors[node.output[0]] = value
            elif node.attribute[0].name.startswith(("value_int", "value_float")):
                constants[node.output[0]] = torch.tensor(value)
    for name, tensor in tensors.items():
        if len(tensor.dims) <= 1 and sum(tensor.dims) <= 64 and not tensor.external_data:
            with contextlib.suppress(TypeError):
                constants[name] = torch.tensor(onnx.numpy_helper.to_array(tensor))
    return constants


def _result_types(
    node: onnx.NodeProto, types: Mapping[str, Any], constants: Mapping[str, Any]
) -> list[onnx.TypeProto]:
    """Ask the operator, on tensors with no data. Failing that, take its first input's type."""
    operator, overload, attributes = _description(node)
    names = [name for name in node.input if name]
    try:
        known = {name: constants.get(name, _stand_in(types[name])) for name in names}
        call = AtenCall(operator, overload, attributes)
        results = call.on_shapes([known.get(name) for name in node.input])
        elements = [DType[str(r.dtype).removeprefix("torch.").upper()] for r in results]
        # With ranks, the compiler can take the nodes that follow. Squeeze's depends on the sizes.
        ranked = "squeeze" not in operator.replace("unsqueeze", "")
        ranked = ranked and all(types[name].HasField("shape") for name in names)
        return [
            onnx.helper.make_tensor_type_proto(
                elements[index], [None] * results[index].dim() if ranked else None
            )
            for index in range(len(node.output))
        ]
    except Exception:
        element = types[names[0]].elem_type if names else DType.FLOAT32
        return [onnx.helper.make_tensor_type_proto(element, None)] * len(node.output)


def _stand_in(declared: Any) -> torch.Tensor:
    sizes = [dim.dim_value or _ANY_SIZE for dim in declared.shape.dim]
    dtype = getattr(torch, DType(declared.elem_type).name.lower())
    return torch.empty(
        sizes if declared.HasField("shape") else [_ANY_SIZE] * 2, dtype=dtype, device="meta"
    )
