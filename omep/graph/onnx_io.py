"""Between omep's graphs and ONNX's protos. A warm start never imports this."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from omep.graph.model import PACKED, Array, DType, Graph, Node, TensorType

_DTYPES = {int(dtype) for dtype in DType}
_NUMBERS = _DTYPES - {DType.STRING}
#: An attribute's array must show its own shape.
_ATTRIBUTE_TYPES = _NUMBERS - PACKED
_CONSTANT_FORMS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def to_model(graph: Graph, name: str = "region") -> onnx.ModelProto:
    """A model that stands alone, with the graph's constants as initializers."""
    opsets = [helper.make_opsetid(domain, version) for domain, version in graph.opsets.items()]
    # Before version 4, every initializer had to be an input too.
    version = max(7, helper.find_min_ir_version_for(opsets, ignore_unknown=True))
    model = onnx.ModelProto(ir_version=version, opset_import=opsets, producer_name="omep")
    _write_graph(model.graph, graph, name, outer=())
    return model


def _write_graph(proto: onnx.GraphProto, graph: Graph, name: str, outer: tuple[str, ...]) -> None:
    proto.name = name
    proto.input.extend(_value_info(graph, value) for value in graph.inputs if value not in outer)
    proto.output.extend(_value_info(graph, value) for value in graph.outputs)
    for value, constant in graph.constants.items():
        if value not in outer:
            proto.initializer.append(_write_tensor(constant, graph.types.get(value), value))
    outputs = set(graph.outputs)
    for node in graph.nodes:
        written = proto.node.add(
            op_type=node.op_type, input=node.inputs, output=node.outputs, name=node.name
        )
        if node.domain:
            written.domain = node.domain
        for key, attribute in node.attributes.items():
            if isinstance(attribute, Graph):
                body = written.attribute.add(name=key, type=AttributeProto.GRAPH).g
                _write_graph(body, attribute, key, node.implicit_inputs)
            elif attribute is not None:
                written.attribute.append(_attribute(graph, node, key, attribute))
        inner = (value for value in node.outputs if value in graph.types and value not in outputs)
        proto.value_info.extend(_value_info(graph, value) for value in inner)


def _write_tensor(array: Array, known: TensorType | None = None, name: str = "") -> TensorProto:
    dtype = DType.of(array)
    shape: Any = known.shape if known and dtype.is_packed else array.shape
    return TensorProto(name=name, data_type=int(dtype), dims=shape, raw_data=array.tobytes())


def _value_info(graph: Graph, name: str) -> onnx.ValueInfoProto:
    if name not in graph.types:
        return onnx.ValueInfoProto(name=name)
    known = graph.types[name]
    return helper.make_tensor_value_info(name, int(known.dtype), known.shape)


def _attribute(graph: Graph, node: Node, key: str, value: Any) -> AttributeProto:
    if isinstance(value, np.ndarray):
        return helper.make_attribute(key, _write_tensor(value))
    if value != ():
        return helper.make_attribute(key, value)
    try:
        schema = onnx.defs.get_schema(node.op_type, graph.opsets[node.domain], node.domain)
        kind = cast(Any, schema.attributes[key].type).value
    except (onnx.defs.SchemaError, KeyError):
        kind = AttributeProto.INTS
    return AttributeProto(name=key, type=kind)


def from_model(model: onnx.ModelProto) -> Graph:
    """The model's graph as ORT would offer it unoptimised: typed, its Constant nodes constants."""
    if model.ByteSize() < onnx.checker.MAXIMUM_PROTOBUF:
        model = onnx.shape_inference.infer_shapes(model)
    opsets = {_domain(opset.domain): opset.version for opset in model.opset_import}
    return _read_graph(model.graph, opsets, {}, overridable=model.ir_version >= 4)


def _domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def _read_graph(
    proto: onnx.GraphProto,
    opsets: Mapping[str, int],
    outer_types: Mapping[str, TensorType],
    overridable: bool,
) -> Graph:
    types = dict(outer_types)
    for info in (*proto.value_info, *proto.output, *proto.input):
        if known := _read_type(info.type):
            types[info.name] = known
    fed = [info.name for info in proto.input]
    constants: dict[str, Array] = {}
    for tensor in proto.initializer:
        if tensor.data_type in _NUMBERS and not (overridable and tensor.name in fed):
            constants[tensor.name] = _read_tensor(tensor)
            types[tensor.name] = TensorType(DType(tensor.data_type), tuple(tensor.dims))
    others = []
    for node in proto.node:
        if (value := _constant_value(node)) is None:
            others.append(node)
        else:
            constants[node.output[0]] = _read_tensor(value)
            types[node.output[0]] = TensorType(DType(value.data_type), tuple(value.dims))
    nodes = tuple(_read_node(node, opsets, types, overridable) for node in others)
    outputs = tuple(info.name for info in proto.output)
    made = {name for node in nodes for name in node.outputs}
    read = (name for node in nodes for name in (*node.inputs, *node.implicit_inputs))
    used = dict.fromkeys((*fed, *read, *outputs))
    inputs = tuple(name for name in used if name and name not in made and name not in constants)
    own_types = {name: types[name] for name in (*used, *constants, *made) if name in types}
    return Graph(nodes, inputs, outputs, own_types, constants, opsets)


def _read_tensor(tensor: TensorProto) -> Array:
    dtype, array = DType(tensor.data_type), numpy_helper.to_array(tensor)
    if dtype.is_packed:
        return np.frombuffer(numpy_helper.from_array(array).raw_data, dtype.numpy)
    return array.view(dtype.numpy)


def _read_type(proto: onnx.TypeProto) -> TensorType | None:
    tensor = proto.tensor_type
    if tensor.elem_type not in _DTYPES:
        return None
    sizes = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    return TensorType(DType(tensor.elem_type), sizes if tensor.HasField("shape") else None)


def _constant_value(node: onnx.NodeProto) -> TensorProto | None:
    if node.op_type != "Constant" or _domain(node.domain) or len(node.attribute) != 1:
        return None
    attribute = node.attribute[0]
    if attribute.name == "value":
        return attribute.t if attribute.t.data_type in _NUMBERS else None
    if attribute.name not in _CONSTANT_FORMS or (value := _read_attribute(attribute)) is None:
        return None
    return _write_tensor(np.asarray(value, _CONSTANT_FORMS[attribute.name]))


def _read_node(
    node: onnx.NodeProto,
    opsets: Mapping[str, int],
    types: Mapping[str, TensorType],
    overridable: bool,
) -> Node:
    attributes: dict[str, Any] = {}
    implicit: dict[str, None] = {}
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            body = attributes[attribute.name] = _read_graph(attribute.g, opsets, types, overridable)
            own = {item.name for item in attribute.g.input}
            own.update(item.name for item in attribute.g.initializer)
            implicit.update(dict.fromkeys(name for name in body.inputs if name not in own))
        else:
            attributes[attribute.name] = _read_attribute(attribute)
    return Node(
        node.op_type,
        tuple(node.input),
        tuple(node.output),
        attributes,
        _domain(node.domain),
        node.name,
        tuple(implicit),
    )


def _read_attribute(attribute: AttributeProto) -> Any:
    match attribute.type:
        case AttributeProto.INT | AttributeProto.FLOAT:
            return helper.get_attribute_value(attribute)
        case AttributeProto.INTS | AttributeProto.FLOATS:
            return tuple(helper.get_attribute_value(attribute))
        case AttributeProto.STRING:
            return attribute.s.decode(errors="replace")
        case AttributeProto.STRINGS:
            return tuple(text.decode(errors="replace") for text in attribute.strings)
        case AttributeProto.TENSOR if attribute.t.data_type in _ATTRIBUTE_TYPES:
            return _read_tensor(attribute.t)
    return None
