"""Translates one FX node to ONNX with torch's exporter, once for all the nodes that are like it."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch
from onnx_ir.passes import common as passes
from onnxscript import optimizer, version_converter
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.onnx._internal.exporter import _core, _ir_passes, _registration

from omep.torch._aten.names import ATEN_DOMAIN, FUSED_OPERATORS
from omep.torch._export.editing import signature
from omep.torch._export.prepare import prepare_operator
from omep.torch._settings import CPU_PROVIDER, ExportSettings
from omep.torch._values import expression, value_of

IR_VERSION = 10
#: What torch's exporter writes. Other opsets are converted from it.
_EXPORTERS_OPSET = 18
_FATAL_ONLY = 4
_MOST_TEMPLATES = 4096

_templates: dict[Hashable, onnx.GraphProto] = {}


def has_onnx_form(node: fx.Node, settings: ExportSettings) -> bool:
    return bool(_registry(settings.opset, settings.fused_attention).is_registered(node.target))


def results_of(node: fx.Node) -> list[fx.Node]:
    """The node itself, or else the items of its tuple that are read."""
    return list(node.users) if isinstance(value_of(node), list | tuple) else [node]


def template_for(node: fx.Node, settings: ExportSettings) -> onnx.GraphProto:
    """A graph from ``node.all_input_nodes`` to ``results_of(node)``, which must not be changed."""
    places = {source: [place] for place, source in enumerate(node.all_input_nodes)}
    key = (
        settings,
        node.target,
        signature(fx.node.map_arg((node.args, node.kwargs), places.__getitem__)),
        _outline([value_of(each) for each in (*places, node)], {}),
        tuple(item.args[1] for item in results_of(node) if item is not node),
    )
    template = _templates.get(key)
    if template is None:
        if len(_templates) >= _MOST_TEMPLATES:
            _templates.clear()
        template = _templates[key] = _export(_alone(node), settings)
    return template


def element_type(value: Any) -> int:
    """ONNX's number for the type of a traced tensor or scalar."""
    described = ir.Value()
    _core._set_shape_type(described, value, complex_to_float=False)
    return int(described.dtype or 0)


def _outline(value: Any, symbols: dict[Any, str]) -> Hashable:
    """All of traced values that shapes a template: of dynamic sizes, only which are equal.

    Each layer's key-value cache may have a symbol of its own.
    """
    if isinstance(value, list | tuple):
        return tuple(_outline(item, symbols) for item in value)
    if isinstance(value, torch.Tensor):
        steps = tuple(expression(stride) == 1 for stride in value.stride())
        return value.dtype, steps, _outline(value.shape, symbols)
    if isinstance(value, torch.SymInt):
        size = expression(value)
        return size if isinstance(size, int) else symbols.setdefault(size, f"s{len(symbols)}")
    return signature(value)


def _alone(node: fx.Node) -> fx.Graph:
    graph = fx.Graph()
    copies = {source: graph.placeholder(source.name) for source in node.all_input_nodes}
    for each in dict.fromkeys([node, *results_of(node)]):
        copies[each] = graph.node_copy(each, copies.__getitem__)
    for original, copy in copies.items():
        copy.meta = {"val": value_of(original)}
    graph.output(tuple(copies[result] for result in results_of(node)))
    return graph


def _export(graph: fx.Graph, settings: ExportSettings) -> onnx.GraphProto:
    types = [element_type(value_of(result)) for result in graph.output_node().args[0]]
    prepare_operator(graph, settings)
    with unset_fake_temporarily(), _quiet(), np.errstate(all="ignore"):
        model = _translate(graph, settings)
        passes.InlinePass()(model)
        version_converter.convert_version(model, max(settings.opset, _EXPORTERS_OPSET))
        # Opset 17 takes as attributes what must first be folded to constants.
        if settings.fold_constants or settings.opset < _EXPORTERS_OPSET:
            optimizer.fold_constants(model, onnx_shape_inference=True)
        _tidy(model, types)
        proto: onnx.ModelProto = ir.to_proto(model)
    if settings.opset < _EXPORTERS_OPSET:
        proto = onnx.version_converter.convert_version(proto, settings.opset)
    if ATEN_DOMAIN not in model.opset_imports:
        _check_loads(proto.SerializeToString())
    return proto.graph


def _translate(graph: fx.Graph, settings: ExportSettings) -> ir.Model:
    """The exporter's last step alone: the graph is already traced, decomposed and typed."""
    model = ir.Model(ir.Graph([], [], nodes=[], name="operator"), ir_version=IR_VERSION)
    _core._translate_fx_graph(
        graph,
        model,
        graph_like=model.graph,
        owned_graphs={},
        lower="at_conversion",
        registry=_registry(settings.opset, settings.fused_attention),
    )
    _ir_passes.add_opset_imports(model)
    model.opset_imports.setdefault("", max(settings.opset, _EXPORTERS_OPSET))
    return model


def _tidy(model: ir.Model, types: list[int]) -> None:
    graph = model.graph
    for index, (value, dtype) in enumerate(zip(graph.outputs, types, strict=True)):
        # Declared, so that ONNX Runtime refuses a form which computes another type.
        result = ir.Value(name=f"result.{index}", type=ir.TensorType(ir.DataType(dtype)))
        graph.append(ir.node("Identity", [value], outputs=[result]))
        graph.outputs[index] = result
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedFunctionsPass(),  # type: ignore[no-untyped-call]
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.ClearMetadataAndDocStringPass(),
        passes.NameFixPass(),
    )(model)


def _check_loads(content: bytes) -> None:
    """Raise unless the model is well typed and ONNX Runtime has a kernel for each node."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = _FATAL_ONLY
    options.add_session_config_entry("session.strict_shape_type_inference", "1")
    # Beneath the Python class, where no hook adds a provider.
    session = onnxruntime.capi._pybind_state.InferenceSession(options, content, False, False)
    session.initialize_session([CPU_PROVIDER], [{}], set())


@functools.cache
def _registry(opset: int, fused_attention: bool) -> Any:
    with _quiet():
        registry = _registration.ONNXRegistry.from_torchlib(max(opset, _EXPORTERS_OPSET))
    if fused_attention:
        for target, conversion in fused_conversions().items():
            registry.register_op(target, conversion)
    return registry


def fused_conversions() -> dict[Any, Callable[..., Any]]:
    """For each fused operator, a function of torch's exporter that writes it as an ATen node."""
    return {target: _aten_node_writer(target) for target in FUSED_OPERATORS}


def _aten_node_writer(target: Any) -> Callable[..., Any]:
    """The node's inputs are all of the operator's arguments, in order."""
    schema = target._schema

    def write(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip((a.name for a in schema.arguments), args, strict=False)) | kwargs
        nodes, inputs = [], []
        for argument in schema.arguments:
            value = given.get(argument.name, argument.default_value)
            if value is not None and not isinstance(value, ir.Value):
                tensor = ir.tensor(np.array(value))
                nodes.append(ir.node("Constant", [], {"value": tensor}))
                value = nodes[-1].outputs[0]
            inputs.append(value)
        attributes = {"operator": schema.name.removeprefix("aten::"), "overload_name": ""}
        nodes.append(
            ir.node("ATen", inputs, attributes, domain=ATEN_DOMAIN, num_outputs=len(schema.returns))
        )
        _core.current_tracer.nodes.extend(nodes)
        return nodes[-1].outputs

    return write


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter logs what is no concern of the user's, such as a missing torchvision."""
    names = (_core.__name__, _registration.__name__, "onnxscript", "onnx_ir")
    loggers = [logging.getLogger(name) for name in names]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
