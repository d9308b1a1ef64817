"""The op types that ``exclude_ops`` means."""

from __future__ import annotations

import functools
import warnings

from omep.errors import OmepWarning
from omep.graph.links import bodies
from omep.graph.model import Graph
from omep.options import suggestion


def spell_op_types(names: frozenset[str], graph: Graph) -> frozenset[str]:
    """The names as the graph spells them, whatever their case. One that is no op type warns."""
    wanted = {name.lower(): name for name in sorted(names)}
    present = _op_types(graph)
    for word in sorted(wanted.keys() - {op_type.lower() for op_type in present}):
        if word not in (known := _known_op_types()):
            nearest = suggestion(wanted[word].capitalize(), known.values())
            message = f"exclude_ops names {wanted[word]!r}, which is no op type.{nearest}"
            warnings.warn(message, OmepWarning, stacklevel=1)
    return frozenset(op_type for op_type in present if op_type.lower() in wanted)


def _op_types(graph: Graph) -> set[str]:
    inner = (_op_types(body) for node in graph.nodes for body in bodies(node))
    return {node.op_type for node in graph.nodes}.union(*inner)


@functools.cache
def _known_op_types() -> dict[str, str]:
    """By their lower case. ONNX Runtime knows more than ``onnx``, and is already imported."""
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    return {schema.name.lower(): schema.name for schema in get_all_operator_schema()}
