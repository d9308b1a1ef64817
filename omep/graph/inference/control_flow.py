"""Types for the results of If and Loop, found by surveying their bodies."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from omep.graph.model import Graph, Node, TensorType

#: Gives sharper types for a body's values, from the types of its inputs.
BodyTypes = Callable[[Graph], Mapping[str, TensorType]]


def common_type(first: TensorType | None, *others: TensorType | None) -> TensorType | None:
    """What holds of a value that may be any of these, if that includes its rank."""
    if first is None or first.shape is None:
        return None
    sizes = [size if isinstance(size, int) else None for size in first.shape]
    for other in others:
        if other is None or other.shape is None or len(other.shape) != len(sizes):
            return None
        sizes = [a if a == b else None for a, b in zip(sizes, other.shape, strict=True)]
    return TensorType(first.dtype, tuple(sizes))


def _output_types(
    body: Graph, given: Mapping[str, TensorType], body_types: BodyTypes
) -> list[TensorType | None]:
    types = {**body.types, **{name: given[name] for name in body.inputs if name in given}}
    types |= body_types(replace(body, types=types))
    return [types.get(name) for name in body.outputs]


def if_results(
    node: Node, given: Mapping[str, TensorType], body_types: BodyTypes
) -> dict[str, TensorType]:
    branches = ["then_branch", "else_branch"]
    # An exporter's conditional Squeeze has branches of two ranks, and static sizes decide it.
    condition = given.get(node.inputs[0])
    if condition and condition.elements and condition.elements[0] is not None:
        branches = [branches[not condition.elements[0]]]
    found = [_output_types(node.attributes[name], given, body_types) for name in branches]
    results = zip(node.outputs, *found, strict=True)
    return {name: known for name, *either in results if name and (known := common_type(*either))}


def loop_results(
    node: Node, given: Mapping[str, TensorType], body_types: BodyTypes
) -> dict[str, TensorType]:
    """For the carried values: the sharpest types that an iteration hands on as it got them.

    The stacked results are left to ORT, since after no iteration they have the rank that it infers.
    """
    body: Graph = node.attributes["body"]
    carried = [common_type(given.get(name)) for name in node.inputs[2:]]
    names = body.inputs[2 : 2 + len(carried)]
    known_anyway = {name: given[name] for name in node.implicit_inputs if name in given}
    for position, name in enumerate(body.inputs[: 2 + len(carried)]):
        if declared := body.types.get(name):
            # ORT passes the count and the condition as scalars, unless the body asks for vectors.
            shape = (declared.shape or ()) if position < 2 else None
            known_anyway[name] = TensorType(declared.dtype, shape)
    while any(carried):
        assumed = {name: known for name, known in zip(names, carried, strict=True) if known}
        after = _output_types(body, known_anyway | assumed, body_types)[1:]
        before, carried = carried, list(map(common_type, carried, after))
        if carried == before:
            break
    return {
        name: known for name, known in zip(node.outputs, carried, strict=False) if name and known
    }
