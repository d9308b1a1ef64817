"""Puts EPContext nodes into a model. ONNX Runtime's own writer would lose those in bodies."""

from __future__ import annotations

import graphlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx
from onnx import helper, numpy_helper

from omep.graph.model import DType
from omep.options import PROVIDER_NAME
from omep.provider.epcontext.writer import BYTES_SUFFIX, ContextNode

_COMPATIBILITY_KEY = f"ep_compatibility_info.{PROVIDER_NAME}"


def _bodies(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Innermost first."""
    for node in graph.node:
        for body in _bodies(node):
            yield from _graphs(body)
    yield graph


def tidy(model: onnx.ModelProto) -> None:
    """Make a model that ONNX Runtime has saved ready to be compiled."""
    graphs = list(_graphs(model.graph))
    for index, body in enumerate(graphs[:-1]):
        # Its name is all that tells the provider which body it is being offered.
        body.name = f"body{index}"
        # Older releases save a body's initializers twice.
        last = {tensor.name: place for place, tensor in enumerate(body.initializer)}
        for place in sorted(set(range(len(body.initializer))) - set(last.values()), reverse=True):
            del body.initializer[place]
    # It imports the newest version of every domain, which an older release might refuse.
    used = {"", "ai.onnx", *(node.domain for graph in graphs for node in graph.node)}
    for place in reversed(range(0 if model.functions else len(model.opset_import))):
        if model.opset_import[place].domain not in used:
            del model.opset_import[place]


def splice(model: onnx.ModelProto, contexts: Sequence[ContextNode], compatibility: str) -> None:
    """Replace each context's nodes with it."""
    if contexts:
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        helper.set_model_props(model, {**metadata, _COMPATIBILITY_KEY: compatibility})
    if contexts and all(opset.domain != "com.microsoft" for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    made = [_node(context, index) for index, context in enumerate(contexts)]
    taken = {name for context in contexts for name in context.inputs}
    graphs = list(_graphs(model.graph))
    for graph in graphs:
        body_name = None if graph is graphs[-1] else graph.name
        pairs = [pair for pair in zip(contexts, made, strict=True) if pair[0].body == body_name]
        replaced = {name for context, _ in pairs for name in context.replaces}
        kept = [node for node in graph.node if replaced.isdisjoint(node.output)]
        nodes = [_copy(node) for node in _in_order([*kept, *(node for _, node in pairs)])]
        del graph.node[:]
        graph.node.extend(nodes)
        _declare(graph, [context for context, _ in pairs])
        twinned = [tensor for tensor in graph.initializer if tensor.name + BYTES_SUFFIX in taken]
        graph.initializer.extend(map(_as_bytes, twinned))
        _drop_unused(graph)


def declare_outputs(path: Path, contexts: Sequence[ContextNode]) -> None:
    """Older releases of ONNX Runtime leave their types out, and cannot open what they wrote."""
    graph = onnx.load(path, "protobuf", load_external_data=False).graph
    count = len(graph.value_info)
    _declare(graph, contexts)
    if missing := graph.value_info[count:]:
        # Protocol buffers that follow one another are merged.
        with path.open("ab") as file:
            file.write(
                onnx.ModelProto(graph=onnx.GraphProto(value_info=missing)).SerializeToString()
            )


def _as_bytes(tensor: onnx.TensorProto) -> onnx.TensorProto:
    """In a file of external data, the twin lies where the tensor does."""
    shape = DType(tensor.data_type).array_shape(tensor.dims)
    twin = onnx.TensorProto(
        name=tensor.name + BYTES_SUFFIX, data_type=onnx.TensorProto.UINT8, dims=shape
    )
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        twin.data_location = tensor.data_location
        twin.external_data.extend(tensor.external_data)
    else:
        twin.raw_data = (
            tensor.raw_data or numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
        )
    return twin


def _copy(node: onnx.NodeProto) -> onnx.NodeProto:
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    return copy


def _node(context: ContextNode, index: int) -> onnx.NodeProto:
    # One copy of the shim is enough.
    attributes = {k: v for k, v in context.attributes.items() if k != "notes" or index == 0}
    name, outputs = f"omep_region_{index}", list(context.outputs)
    node = helper.make_node("EPContext", context.inputs, outputs, name, domain="com.microsoft")
    node.attribute.extend(helper.make_attribute(key, value) for key, value in attributes.items())
    return node


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for body in _bodies(node):
        own = {value.name for value in body.input} | {tensor.name for tensor in body.initializer}
        own.update(name for inner in body.node for name in inner.output)
        yield from _names_read(body) - own


def _names_read(graph: onnx.GraphProto) -> set[str]:
    return {name for node in graph.node for name in _reads(node)} | {o.name for o in graph.output}


def _in_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    makers = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    needs = {
        i: sorted({makers[n] for n in _reads(node) if n in makers}) for i, node in enumerate(nodes)
    }
    return [nodes[i] for i in graphlib.TopologicalSorter(needs).static_order()]


def _declare(graph: onnx.GraphProto, contexts: Sequence[ContextNode]) -> None:
    """ONNX Runtime cannot infer the types of an EPContext node's outputs."""
    declared = {value.name for value in (*graph.value_info, *graph.output)}
    for context in contexts:
        for name, known in context.outputs.items():
            if name not in declared:
                sizes = known.shape and [s if isinstance(s, int) else None for s in known.shape]
                graph.value_info.append(helper.make_tensor_value_info(name, known.dtype, sizes))


def _drop_unused(graph: onnx.GraphProto) -> None:
    """Constants that became code, of which ONNX Runtime would warn, and values that are gone."""
    used = _names_read(graph) | {value.name for value in graph.input}
    used.update(name for node in graph.node for name in node.output)
    for items in (graph.initializer, graph.value_info):
        for index in reversed(range(len(items))):
            if items[index].name not in used:
                del items[index]
