"""Types for the results of a declined node, from what the compiler knows of its inputs.

ORT loses ranks and sizes at a computed Reshape, and nothing after that could be compiled.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import numpy_helper, shape_inference

from omep.graph.links import bodies
from omep.graph.model import Array, Graph, Node, TensorType, is_structural
from omep.graph.onnx_io import from_model, to_model

#: Marks the sizes that inference only copied from an input.
_COPIED = "omep_dynamic"


def infer_results(
    node: Node, graph: Graph, given: Mapping[str, TensorType]
) -> dict[str, TensorType]:
    """Only for the results of which ONNX's inference can tell the rank."""
    if node.domain or any(bodies(node)) or not set(node.inputs) - {""} <= set(given):
        return {}
    values = {name: array for name in given if (array := _value(graph, name, given)) is not None}
    types = {name: _with_named_sizes(name, known) for name, known in given.items()}
    inputs = tuple(name for name in given if name not in values)
    outputs = tuple(name for name in node.outputs if name)
    try:
        model = to_model(Graph((node,), inputs, outputs, types, {}, graph.opsets))
        model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in values.items())
        inferred = from_model(shape_inference.infer_shapes(model, strict_mode=True)).types
    except (shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return {}
    return {
        name: _merged(graph.types.get(name), inferred[name])
        for name in outputs
        if name in inferred and inferred[name].shape is not None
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
