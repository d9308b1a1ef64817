"""Which operators compute each row of a result from the same row of their inputs."""

from __future__ import annotations

from collections.abc import Mapping

from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.ops.registry import MICROSOFT
from omep.graph import symbolic as sym
from omep.graph.model import Node
from omep.graph.symbolic import Size

#: For each input that has rows, by position: the axis that holds them. The others are read whole.
RowAxes = dict[int, int]

_ELEMENTWISE_NAMES = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BiasGelu BitShift BitwiseAnd BitwiseNot BitwiseOr
    BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Dropout Elu Equal Erf Exp FastGelu Floor Gelu
    Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log
    Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow QuickGelu Reciprocal Relu Round Selu Shrink
    Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor
"""
_ELEMENTWISE = frozenset(_ELEMENTWISE_NAMES.split())


def integers(
    node: Node, values: Mapping[str, Tensor], name: str, position: int
) -> list[int] | None:
    """A list that is an attribute or an input: empty if it is absent, ``None`` if not constant."""
    if position >= len(node.inputs) or not node.inputs[position]:
        return list(node.attributes.get(name, ()))
    sizes = values[node.inputs[position]].known_sizes()
    known = [size for size in sizes if isinstance(size, int)]
    return known if known and len(known) == len(sizes) else None


def row_axes(node: Node, values: Mapping[str, Tensor], axis: int, opset: int) -> RowAxes:
    """Where the rows along this axis of the results come from. Empty if the node mixes them."""
    inputs = {position: values[name] for position, name in enumerate(node.inputs) if name in values}
    rank, get = values[node.outputs[0]].rank, node.attributes.get

    def broadcast(*positions: int) -> RowAxes:
        found = {i: axis + inputs[i].rank - rank for i in positions if i in inputs}
        return {i: at for i, at in found.items() if at >= 0 and inputs[i].shape[at] != 1}

    def is_scalar(*positions: int) -> bool:
        return all(inputs[i].count == 1 for i in positions if i in inputs)

    is_last = axis == rank - 1
    match node.op_type if node.domain in ("", MICROSOFT) else "":
        case name if name in _ELEMENTWISE:
            return broadcast(*inputs)
        case "Transpose":
            return {0: (get("perm") or range(rank)[::-1])[axis]}
        case "LayerNormalization" | "RMSNormalization" | "SimplifiedLayerNormalization":
            return broadcast(*inputs) if axis < get("axis", -1) % rank else {}
        case "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization" if not is_last:
            return {0: axis} | ({1: inputs[1].rank - 2} if axis == rank - 2 else broadcast(1))
        case "Softmax" | "LogSoftmax" if opset < 13:
            return {0: axis} if axis < get("axis", 1) % rank else {}
        case "Softmax" | "LogSoftmax" | "LpNormalization" if axis != get("axis", -1) % rank:
            return {0: axis}
        case "Concat" if axis != get("axis", 0) % rank:
            return (
                dict.fromkeys(inputs, axis)
                if all(0 not in x.shape for x in inputs.values())
                else {}
            )
        case "Split" if axis != get("axis", 0) % rank:
            return {0: axis}
        case "Slice" if sliced := integers(node, values, "axes", 3):
            return {} if axis in (a % rank for a in sliced) else {0: axis}
        case name if name.startswith("Reduce") and (gone := integers(node, values, "axes", 1)):
            kept = [a for a in range(inputs[0].rank) if not {a, a - inputs[0].rank} & {*gone}]
            source = axis if get("keepdims", 1) else kept[axis]
            return {0: source} if source in kept else {}
        case "QuantizeLinear" | "DequantizeLinear" if is_scalar(1, 2) and not get("block_size"):
            return broadcast(0)
        case "MatMul" | "MatMulInteger" if not is_last and is_scalar(2):
            if min(inputs[0].rank, inputs[1].rank) >= 2 and (axis == rank - 2 or is_scalar(3)):
                return {0: inputs[0].rank - 2} if axis == rank - 2 else broadcast(0, 1)
        case "MatMulNBits" if not is_last:
            return {0: axis}
        case "Gemm" if not is_last:
            return {0: int(bool(get("transA", 0)))} | broadcast(2)
        case "Attention" if not node.domain and axis == rank - 2:
            return _queries(node, inputs, axis, mask=3)
        case "MultiHeadAttention" if axis == 1 and inputs[0].rank == 3 and 1 in inputs:
            return (
                _queries(node, inputs, axis, mask=5)
                if 4 not in inputs or inputs[4].rank == 2
                else {}
            )
    return {}


def _queries(node: Node, inputs: Mapping[int, Tensor], axis: int, mask: int) -> RowAxes:
    """A query may move to another row only if what it sees does not depend on its position."""
    has_window = any("window" in key and size >= 0 for key, size in node.attributes.items())
    if has_window or any(node.outputs[1:]) or max(inputs) > mask or is_causal(node):
        return {}
    return {0: axis} | ({mask: inputs[mask].rank - 2} if mask in inputs else {})


def is_causal(node: Node) -> bool:
    return bool(node.attributes.get("is_causal") or node.attributes.get("unidirectional"))


def reshaped_rows(x: Tensor, result: Tensor, axis: int, length: Size) -> tuple[int, bool] | None:
    """Where ``x`` has the rows that its reshape has along this axis, in sequences of this length.

    It gives the axis, and whether that holds several sequences, as only axis 0 may.
    """
    if axis and result.shape[axis] != length:
        return None
    inner = sym.product(result.shape[axis + 1 :])
    for source in reversed(range(x.rank)):
        if sym.product(x.shape[source + 1 :]) != inner:
            continue
        size = x.shape[source]
        if size == length or (source == 0 and sym.exact_quotient(size, length) is not None):
            return source, size != length
        # Broadcasting only grows sizes. The counts are equal, so here it has grown none.
        pairs = zip(x.shape[: axis + 1], result.shape, strict=False)
        if (source, result.shape[axis]) == (axis, length) and all(
            sym.broadcast_members(old) >= sym.broadcast_members(new) for old, new in pairs
        ):
            return source, False
    return None
