"""Which of a graph's operators must run in torch, and why."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from omep.torch._aten.names import ATTENTION, FUSED_OPERATORS
from omep.torch._values import (
    fills_its_storage,
    is_scalar,
    is_size,
    shape_of,
    tensors_in,
    unsupported_tensor,
    value_of,
)

aten = torch.ops.aten
#: Gives the reason if an operator's ONNX form would not do what torch does with these arguments.
Rule = Callable[[dict[str, Any]], str | None]

EMPTY_TENSOR = "a tensor is empty"
CASTS = (aten._to_copy.default, torch.ops.prims.convert_element_type.default)
#: Each with the operator that gives its values alone.
MAX_POOLS = {
    aten.max_pool2d_with_indices.default: aten.max_pool2d.default,
    aten.max_pool3d_with_indices.default: aten.max_pool3d.default,
}
SHIFTS = {
    **dict.fromkeys((aten.__lshift__, aten.bitwise_left_shift), "left"),
    **dict.fromkeys((aten.__rshift__, aten.bitwise_right_shift), "right"),
}

_READS_STORAGE = (aten.as_strided, aten.as_strided_scatter, aten.as_strided_copy)
_ALLOCATES = (aten.empty, aten.empty_strided, aten.empty_permuted, aten.new_empty_strided)


def _always(reason: str) -> Rule:
    return lambda arguments: reason


def _average_pool(arguments: dict[str, Any]) -> str | None:
    if arguments["divisor_override"] or arguments["ceil_mode"]:
        return "its ONNX form divides otherwise, with ceil_mode or divisor_override"
    return None


def _scatter(arguments: dict[str, Any]) -> str | None:
    source = arguments.get("src")
    if source is not None and shape_of(source) != shape_of(arguments["index"]):
        return "ONNX needs as many values as indices"
    if (
        arguments.get("reduce") in ("mean", "amax", "amin")
        or arguments.get("include_self") is False
    ):
        return "ONNX has no such reduction, or none that keeps NaN"
    return None


def _is_integral(operand: Any) -> bool:
    value = value_of(operand) if isinstance(operand, fx.Node) else operand
    if isinstance(value, torch.Tensor):
        return not value.is_floating_point()
    return isinstance(value, int | torch.SymInt)


def _integer_product(arguments: dict[str, Any]) -> str | None:
    operands = [value for value in arguments.values() if isinstance(value, fx.Node)]
    if all(map(_is_integral, operands)) and _is_integral(arguments.get("exponent", 0)):
        return "ONNX Runtime multiplies integers in floating point"
    return None


def _rounded_division(arguments: dict[str, Any]) -> str | None:
    """Compiled for integers, and a divisor that is known to be positive."""
    if arguments.get("rounding_mode", "floor") is None:
        return None
    dividend, divisor = arguments["self"], arguments["other"]
    if not (_is_integral(dividend) and _is_integral(divisor)):
        return "its ONNX form rounds otherwise"
    number = value_of(divisor) if isinstance(divisor, fx.Node) else divisor
    return None if is_size(number) and is_size(number - 1) else "its divisor may be zero"


def _division(arguments: dict[str, Any]) -> str | None:
    return _rounded_division(arguments) if "rounding_mode" in arguments else None


def _range(arguments: dict[str, Any]) -> str | None:
    bounds = [arguments.get(name, 0) for name in ("start", "end", "step")]
    if all(
        _is_integral(bound) or (type(bound) is float and bound.is_integer()) for bound in bounds
    ):
        return None
    return "torch counts fractional steps in float64"


def _shift(arguments: dict[str, Any]) -> str | None:
    tensor, places = arguments["self"], arguments["other"]
    if isinstance(tensor, fx.Node) and type(places) is int:
        bits = 8 * value_of(tensor).dtype.itemsize
        if 0 <= places < min(bits, 63):
            return None
    return "ONNX has no shift of signed integers, nor one past a type's width"


def _view(arguments: dict[str, Any]) -> str | None:
    return "it reads a tensor's bits as another type" if "dtype" in arguments else None


_INEXACT = (
    aten.angle,
    aten.atan2,
    aten.diagonal,
    aten.diagonal_copy,
    aten.grid_sampler_2d,
    aten.linspace,
    aten.logcumsumexp,
    aten.logspace,
    aten._upsample_bilinear2d_aa,
    aten._upsample_bicubic2d_aa,
    aten._embedding_bag,
    aten._embedding_bag_forward_only,
    aten.embedding_renorm,
    aten.histc,
    aten.erfc,
    aten.special_erfcx,
)
_RULES: dict[Any, Rule] = {
    **dict.fromkeys(_READS_STORAGE, _always("it reads a tensor's storage")),
    **dict.fromkeys(_ALLOCATES, _always("it only allocates")),
    **dict.fromkeys(_INEXACT, _always("its ONNX form gives other results")),
    **dict.fromkeys((aten.mm, aten.bmm, aten.addmm, aten.pow, aten.prod), _integer_product),
    **dict.fromkeys((aten.remainder, aten.fmod), _rounded_division),
    **dict.fromkeys(SHIFTS, _shift),
    aten.view: _view,
    aten.arange: _range,
    aten.div: _division,
    **dict.fromkeys((aten.avg_pool2d, aten.avg_pool3d), _average_pool),
    **dict.fromkeys((aten.scatter, aten.scatter_add, aten.scatter_reduce), _scatter),
    **dict.fromkeys(
        (aten.sort, aten.topk), _always("ONNX orders ties and NaN otherwise than torch")
    ),
}


def is_computation(node: fx.Node) -> bool:
    """Whether running a node in torch is a fallback, and not just book-keeping."""
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    if getattr(node.target, "overloadpacket", None) in _ALLOCATES:
        return False
    return bool(tensors_in(value_of(node)))


def find_refusals(graph: fx.Graph, fused_attention: bool) -> dict[fx.Node, str]:
    """The nodes that can be told from their arguments to belong in torch."""
    calls = [node for node in graph.nodes if node.op == "call_function"]
    operators = [node.target for node in calls if isinstance(node.target, torch._ops.OpOverload)]
    if any(target._schema.is_mutable for target in operators):
        return dict.fromkeys(calls, "the graph writes to a tensor in place")
    reads_storage = any(target.overloadpacket in _READS_STORAGE for target in operators)
    refusals: dict[fx.Node, str] = {}
    for node in calls:
        if node.target is operator.getitem:
            reason = refusals.get(node.args[0])
        else:
            reason = None if is_size_arithmetic(node) else _refusal(node, reads_storage)
        if not reason and not (fused_attention and node.target in FUSED_OPERATORS):
            reason = _partial_form(node)
        if reason:
            refusals[node] = reason
    return refusals


def is_size_arithmetic(node: fx.Node) -> bool:
    """Whether a node makes a Python number from shapes and other Python numbers."""
    return is_scalar(node) and (
        node.target is aten.sym_size.int or not isinstance(node.target, torch._ops.OperatorBase)
    )


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """An operator's arguments by name, in the order of its schema, with defaults filled in."""
    schema = node.target._schema.arguments
    given = dict(zip((argument.name for argument in schema), node.args, strict=False)) | node.kwargs
    return {argument.name: given.get(argument.name, argument.default_value) for argument in schema}


def _refusal(node: fx.Node, reads_storage: bool) -> str | None:
    if not isinstance(node.target, torch._ops.OpOverload):
        return "it is no ATen operator"
    if torch.Tag.nondeterministic_seeded in node.target.tags and _draws(node):
        return "random numbers come from torch's generator"
    results = tensors_in(value_of(node))
    if not results:
        return "it returns no tensor"
    if node.meta.get("unbacked_bindings"):
        return "the shape of its result depends on the data"
    operands = [value_of(source) for source in node.all_input_nodes]
    if any(operand is None for operand in operands):
        return "the type of an operand is unknown"
    for tensor in results if _is_scalar_cast(node) else tensors_in(operands) + results:
        if reason := unsupported_tensor(tensor):
            return reason
    if any(0 in shape_of(tensor) for tensor in tensors_in(operands) + results[:1]):
        return EMPTY_TENSOR
    if reads_storage and not node.target.is_view and not all(map(fills_its_storage, results)):
        return "the graph may read its result's storage"
    arguments = named_arguments(node)
    if _names_missing_axis(node, arguments):
        return "ONNX has no axes in a tensor of rank 0"
    rule = _RULES.get(node.target.overloadpacket)
    return rule(arguments) if rule else None


def _partial_form(node: fx.Node) -> str | None:
    """Why an operator that is exported for its first result alone cannot be, in this graph."""
    if node.target not in (ATTENTION, *MAX_POOLS):
        return None
    if any(user.args[1] != 0 and user.users for user in node.users):
        return "ONNX gives other values for its second result"
    if node.target is ATTENTION and not has_fixed_heads(*map(value_of, node.args[:2])):
        return "the number or the size of its heads is dynamic"
    return None


def has_fixed_heads(query: torch.Tensor, key: torch.Tensor) -> bool:
    """Whether attention can be spelled out with no guard on the sizes of its operands."""
    (_, queries, _, channels), keys = shape_of(query), shape_of(key)[1]
    return type(channels) is int and (queries == keys or type(queries) is type(keys) is int)


def _is_scalar_cast(node: fx.Node) -> bool:
    """Whether a node casts a Python float, which dynamo passes as a float64 tensor."""
    if node.target not in CASTS:
        return False
    source = value_of(node.args[0])
    return bool(source.dtype == torch.float64 and source.dim() == 0 and source.is_cpu)


def _names_missing_axis(node: fx.Node, arguments: dict[str, Any]) -> bool:
    """torch lets axis 0 or -1 of a scalar be named."""
    if arguments.get("dim") in (None, []) or node.target is aten.unsqueeze.default:
        return False
    return any(tensor.dim() == 0 for tensor in tensors_in(value_of(node.all_input_nodes[0])))


def _draws(node: fx.Node) -> bool:
    return bool(named_arguments(node).get("dropout_p", True))
