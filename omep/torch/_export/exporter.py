"""Turns segments into ONNX models with torch's exporter. A warm start never imports this."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
from onnx_ir.passes import common as passes
from onnxscript import optimizer, version_converter
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.onnx._internal.exporter import _core, _ir_passes, _registration

from omep.torch._aten.names import ATEN_DOMAIN, FUSED_OPERATORS
from omep.torch._export.partition import Partition, Segment, isolate
from omep.torch._export.prepare import prepare
from omep.torch._export.rewrites import apply_rewrites
from omep.torch._export.store import ExportedGraph, ExportedModel, describe
from omep.torch._export.support import find_refusals, is_size_arithmetic
from omep.torch._settings import CPU_PROVIDER, ExportSettings

_IR_VERSION = 10
_FATAL_ONLY = 4


def export_graph(graph: fx.Graph, settings: ExportSettings) -> ExportedGraph:
    """Export all that can be. A node that spoils its segment moves to torch, and the rest stay."""
    registry = _registry(settings.opset, settings.fused_attention)
    refusals = find_refusals(graph)
    for node in graph.nodes:
        if node.op != "call_function" or node in refusals or is_size_arithmetic(node):
            continue
        if not registry.is_registered(node.target):
            _refuse(node, "it has no ONNX form", refusals)
    trials: dict[str, str | None] = {}
    while True:
        refused_before = len(refusals)
        models = []
        for segment in Partition(graph, refusals).segments:
            try:
                models.append(_export(segment, settings))
            except Exception as error:
                for node, reason in _blame(segment, error, settings, trials).items():
                    _refuse(node, reason, refusals)
        if len(refusals) == refused_before:
            positions = {node: position for position, node in enumerate(graph.nodes)}
            return ExportedGraph({positions[n]: why for n, why in refusals.items()}, models)


def _refuse(node: fx.Node, reason: str, refusals: dict[fx.Node, str]) -> None:
    refusals[node] = reason
    if isinstance(node.meta.get("val"), list | tuple):
        refusals.update(dict.fromkeys(node.users, reason))


def _blame(
    segment: Segment, error: Exception, settings: ExportSettings, trials: dict[str, str | None]
) -> dict[fx.Node, str]:
    """The nodes that fail alone too, or else all of them. ``trials`` remembers each kind."""
    nodes = [node.meta["origin"] for node in segment.graph.nodes if "origin" in node.meta]
    blamed = {}
    for node in nodes:
        if not isinstance(node.target, torch._ops.OpOverload) or is_size_arithmetic(node):
            continue
        alone = isolate(node)
        kind = describe(alone.graph)
        if kind not in trials:
            try:
                _export(alone, settings)
                trials[kind] = None
            except Exception as failure:
                trials[kind] = _reason(failure)
        if reason := trials[kind]:
            blamed[node] = reason
    if blamed:
        return blamed
    arithmetic = [node for node in nodes if is_size_arithmetic(node)]
    whole = [node for node in nodes if not isinstance(node.meta["val"], list | tuple)]
    return dict.fromkeys(arithmetic or [*whole, *nodes], _reason(error))


def _reason(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return f"its export failed: {type(error).__name__}: {first_line[:200]}"


def _export(segment: Segment, settings: ExportSettings) -> ExportedModel:
    graph = prepare(segment)
    with unset_fake_temporarily(), _quiet(), np.errstate(all="ignore"):
        model = _translate(graph, settings)
        passes.InlinePass()(model)
        version_converter.convert_version(model, settings.opset)
        if settings.fold_constants:
            optimizer.fold_constants(model, onnx_shape_inference=True)
        applied = apply_rewrites(model, settings.rewrites)
        _tidy(model)
        if settings.rename_inputs:
            _rename(model)
        content = ir.to_proto(model).SerializeToString()
    if ATEN_DOMAIN not in model.opset_imports:
        _check_loads(content)
    return ExportedModel(
        content,
        [str(value.name) for value in model.graph.inputs],
        [str(value.name) for value in model.graph.outputs],
        applied,
    )


def _translate(graph: fx.Graph, settings: ExportSettings) -> ir.Model:
    """The exporter's last step alone: the graph is already traced, decomposed and typed."""
    model = ir.Model(
        ir.Graph([], [], nodes=[], name="main_graph"), ir_version=_IR_VERSION, producer_name="omep"
    )
    _core._translate_fx_graph(
        graph,
        model,
        graph_like=model.graph,
        owned_graphs={},
        lower="at_conversion",
        registry=_registry(settings.opset, settings.fused_attention),
    )
    _ir_passes.add_opset_imports(model)
    for value, node in zip(model.graph.outputs, graph.output_node().args[0], strict=True):
        # Declared, so that ONNX Runtime refuses a form which computes another type.
        value.dtype = _core.torch_dtype_to_onnx_dtype(node.meta["val"].dtype)
    return model


def _tidy(model: ir.Model) -> None:
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedFunctionsPass(),  # type: ignore[no-untyped-call]
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.ClearMetadataAndDocStringPass(),
        passes.NameFixPass(),
    )(model)
    # Each result needs a buffer of its own, which the caller may write to.
    graph = model.graph
    seen = set()
    for index, value in enumerate(graph.outputs):
        if value.producer() is None or value in seen:
            copy = ir.Value(name=f"{value.name}.copy{index}", type=value.type, shape=value.shape)
            graph.append(ir.node("Identity", [value], outputs=[copy]))
            graph.outputs[index] = copy
        seen.add(value)


def _rename(model: ir.Model) -> None:
    for prefix, values in (("input", model.graph.inputs), ("output", model.graph.outputs)):
        for index, value in enumerate(values):
            value.name = f"{prefix}{index}"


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
        registry = _registration.ONNXRegistry.from_torchlib(opset)
    for operator in FUSED_OPERATORS:
        registry.functions.pop(operator.name(), None)
        if fused_attention:
            registry.register_op(operator, _aten_node_writer(operator))
    return registry


def _aten_node_writer(operator: Any) -> Any:
    """Writes an operator as an ATen node, whose inputs are all of its arguments, in order."""
    schema = operator._schema

    def write(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip((a.name for a in schema.arguments), args, strict=False)) | kwargs
        nodes, inputs = [], []
        for argument in schema.arguments:
            value = given.get(argument.name, argument.default_value)
            if value is not None and not isinstance(value, ir.Value):
                dtype = ir.DataType.DOUBLE if isinstance(value, float) else None
                nodes.append(ir.node("Constant", [], {"value": ir.tensor(value, dtype=dtype)}))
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
