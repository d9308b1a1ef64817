"""Asks an operator's schema for the types of its results: ONNX's, or else ORT's own."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import shape_inference
from onnxruntime.capi import _pybind_state as ort_state

from omep.graph.links import bodies, values_read
from omep.graph.model import Array, Graph, Node, TensorType, is_structural
from omep.graph.onnx_io import from_model, to_model

#: Marks the sizes that inference only copied from an input.
_COPIED = "omep_dynamic"


def results_by_schema(
    node: Node, graph: Graph, given: Mapping[str, TensorType]
) -> dict[str, TensorType]:
    """Only for the results of which the schema can tell the rank."""
    read = dict.fromkeys(values_read(node))
    is_standard = onnx.defs.has(node.op_type, node.domain)
    # ORT's operators with bodies, such as BeamSearch, hold whole models.
    if not read.keys() <= given.keys() or (any(bodies(node)) and not is_standard):
        return {}
    values = {name: array for name in read if (array := _value(graph, name, given)) is not None}
    types = {name: _with_named_sizes(name, given[name]) for name in read}
    inputs = tuple(name for name in read if name not in values)
    outputs = tuple(name for name in node.outputs if name)
    alone = Graph((node,), inputs, outputs, types, values, graph.opsets)
    inferred = _ask_onnx(alone) if is_standard else _ask_ort(alone, graph.types)
    return {
        name: _merged(graph.types.get(name), inferred[name])
        for name in outputs
        if name in inferred and inferred[name].shape is not None
    }


def _ask_onnx(graph: Graph) -> Mapping[str, TensorType]:
    try:
        return from_model(shape_inference.infer_shapes(to_model(graph), strict_mode=True)).types
    except (shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return {}


def _ask_ort(graph: Graph, declared: Mapping[str, TensorType]) -> Mapping[str, TensorType]:
    """ORT infers shapes as it loads a model, before it looks for kernels or providers."""
    options = ort_state.SessionOptions()
    options.log_severity_level = 4
    try:
        loaded = ort_state.InferenceSession(
            options, to_model(graph).SerializeToString(), False, False
        )
    except (ort_state.Fail, ort_state.InvalidArgument, ort_state.InvalidGraph):
        return {}
    # It shows an unknown rank as it shows a scalar.
    return {
        output.name: TensorType(declared[output.name].dtype, tuple(output.shape) or None)
        for output in loaded.outputs_meta
        if output.name in declared
    }


def _value(graph: Graph, name: str, given: Mapping[str, TensorType]) -> Array | None:
    if name in graph.constants:
        return graph.constants[name] if is_structural(graph.constants[name]) else None
    known = given[name]
    if known.elements is None or None in known.elements:
        return None
    return np.array(known.elements, known.dtype.numpy).reshape(np.array(known.shape, int))


def _with_named_sizes(name: str, known: TensorType) -> TensorType:
    if known.shape is None:
        return known
    sizes = (
        size if isinstance(size, int) else f"{_COPIED} {name} {axis}"
        for axis, size in enumerate(known.shape)
    )
    return dataclasses.replace(known, shape=tuple(sizes))


def _merged(declared: TensorType | None, inferred: TensorType) -> TensorType:
    """A declared size may be stale, as when only a model's inputs were made dynamic."""
    sizes = inferred.shape or ()
    stated = declared.shape if declared and len(declared.shape or ()) == len(sizes) else None

    def size(axis: int) -> int | None:
        found = sizes[axis]
        if isinstance(found, str) and found.startswith(_COPIED):
            return None
        known = [n for n in (found, stated[axis] if stated else None) if isinstance(n, int)]
        # ONNX and ORT disagree on some empty results, such as NonZero's for a scalar.
        return known[0] if len(set(known)) == 1 and known[0] > 0 else None

    return TensorType((declared or inferred).dtype, tuple(map(size, range(len(sizes)))))
