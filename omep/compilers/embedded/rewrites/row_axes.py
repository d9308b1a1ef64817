"""Which operators compute each row of a result from the same row of their inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.ops.linalg.einsum import parse_equation
from omep.graph import symbolic as sym
from omep.graph.model import Node
from omep.graph.symbolic import Size

#: For each input that has rows, by position: the axis that holds them. The others are read whole.
RowAxes = dict[int, int]


def integers(
    node: Node, values: Mapping[str, Tensor], name: str, position: int
) -> list[int] | None:
    """A list that is an attribute or an input: empty if it is absent, ``None`` if not constant."""
    if position >= len(node.inputs) or not node.inputs[position]:
        return list(node.attributes.get(name, ()))
    sizes = values[node.inputs[position]].known_sizes()
    known = [size for size in sizes if isinstance(size, int)]
    return known if known and len(known) == len(sizes) else None


@dataclass(frozen=True)
class _Site:
    """A node, and the axis of its results that holds the rows."""

    node: Node
    values: Mapping[str, Tensor]
    axis: int
    opset: int

    @functools.cached_property
    def inputs(self) -> dict[int, Tensor]:
        return {i: self.values[n] for i, n in enumerate(self.node.inputs) if n in self.values}

    @property
    def rank(self) -> int:
        return self.values[self.node.outputs[0]].rank

    def attribute(self, name: str, default: Any = 0) -> Any:
        return self.node.attributes.get(name, default)

    def own_axis(self, default: int) -> int:
        return int(self.attribute("axis", default)) % self.inputs[0].rank

    def broadcast(self, *positions: int) -> RowAxes:
        inputs = self.inputs
        found = {i: self.axis + inputs[i].rank - self.rank for i in positions if i in inputs}
        return {i: at for i, at in found.items() if at >= 0 and inputs[i].shape[at] != 1}

    def is_scalar(self, *positions: int) -> bool:
        return all(self.inputs[i].count == 1 for i in positions if i in self.inputs)


_Rule = Callable[[_Site], RowAxes]
_RULES: dict[str, _Rule] = {}


def row_axes(node: Node, values: Mapping[str, Tensor], axis: int, opset: int) -> RowAxes:
    """Where the rows along this axis of the results come from. Empty if the node mixes them."""
    rule = _RULES.get(node.op_type)
    return rule(_Site(node, values, axis, opset)) if rule and node.inputs[0] in values else {}


def _rule(op_types: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(op_types.split(), rule))
        return rule

    return register


@_rule("""
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BiasGelu BitShift BitwiseAnd BitwiseNot BitwiseOr
    BitwiseXor Ceil Celu Clip Cos Cosh Div Dropout Elu Equal Erf Exp FastGelu Floor Gelu Greater
    GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max
    Mean Min Mish Mod Mul Neg Not Or PRelu Pow QLinearAdd QLinearLeakyRelu QLinearMul QLinearSigmoid
    QuickGelu Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum
    Swish Tan Tanh ThresholdedRelu Where Xor
""")
def _elementwise(site: _Site) -> RowAxes:
    return site.broadcast(*site.inputs)


@_rule("Cast CastLike")
def _cast(site: _Site) -> RowAxes:
    return {0: site.axis}


@_rule("Transpose")
def _transpose(site: _Site) -> RowAxes:
    return {0: (site.attribute("perm") or range(site.rank)[::-1])[site.axis]}


@_rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _layer_normalization(site: _Site) -> RowAxes:
    return _elementwise(site) if site.axis < site.own_axis(-1) else {}


@_rule("SkipLayerNormalization SkipSimplifiedLayerNormalization")
def _skip_normalization(site: _Site) -> RowAxes:
    if site.axis == site.rank - 2:
        return {0: site.axis, 1: site.inputs[1].rank - 2}
    return site.broadcast(0, 1) if site.axis < site.rank - 2 else {}


@_rule("Softmax LogSoftmax")
def _softmax(site: _Site) -> RowAxes:
    # Older opsets take all the axes from theirs on as one.
    mixes = site.axis >= site.own_axis(1) if site.opset < 13 else site.axis == site.own_axis(-1)
    return {} if mixes else {0: site.axis}


@_rule("BatchNormalization Concat CumProd CumSum LpNormalization Slice Split")
def _along_other_axes(site: _Site) -> RowAxes:
    node, axes = site.node, None
    match node.op_type:
        case "Slice":
            axes = integers(node, site.values, "axes", 3)
        case "CumProd" | "CumSum":
            axes = integers(node, site.values, "axis", 1)
        case "BatchNormalization":
            axes = [1]
        case _ if all(0 not in x.shape for x in site.inputs.values()):
            axes = [site.own_axis(-1 if node.op_type == "LpNormalization" else 0)]
    if not axes or site.axis in (axis % site.rank for axis in axes):
        return {}
    return dict.fromkeys(site.inputs if node.op_type == "Concat" else [0], site.axis)


@_rule("QuantizeLinear DequantizeLinear")
def _quantization(site: _Site) -> RowAxes:
    is_shared = site.is_scalar(1, 2) or site.axis != site.own_axis(1)
    return {0: site.axis} if is_shared and not site.attribute("block_size") else {}


@_rule("""
    ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare
""")
def _reduction(site: _Site) -> RowAxes:
    is_search = site.node.op_type.startswith("Arg")
    axes = [site.own_axis(0)] if is_search else integers(site.node, site.values, "axes", 1)
    if not axes:
        return {}
    rank = site.inputs[0].rank
    kept = sorted(set(range(rank)) - {axis % rank for axis in axes})
    source = site.axis if site.attribute("keepdims", 1) else kept[site.axis]
    return {0: source} if source in kept else {}


#: The right side's position, and those of the inputs that may hold a number for each left row.
_MATMULS: dict[str, tuple[int, tuple[int, ...]]] = {
    "FusedMatMul": (1, ()),
    "MatMul": (1, ()),
    "MatMulInteger": (1, (2,)),
    "MatMulIntegerToFloat": (1, (2, 4)),
    "QLinearMatMul": (3, (1, 2, 6, 7)),
}


@_rule(" ".join(_MATMULS))
def _matmul(site: _Site) -> RowAxes:
    right, by_row = _MATMULS[site.node.op_type]
    ranks = site.inputs[0].rank, site.inputs[right].rank
    moves_batch = site.attribute("transBatchA") or site.attribute("transBatchB")
    if min(ranks) < 2 or moves_batch or not site.is_scalar(*by_row):
        return {}
    if site.axis == site.rank - 2:
        return {0: ranks[0] - (1 if site.attribute("transA") else 2)}
    has_stacked_scales = any(x.rank > 1 for i, x in site.inputs.items() if i not in (0, right))
    return {} if site.axis == site.rank - 1 or has_stacked_scales else site.broadcast(0, right)


@_rule("MatMulNBits")
def _matmul_with_weights(site: _Site) -> RowAxes:
    return {0: site.axis} if site.axis < site.rank - 1 else {}


@_rule("Gemm QGemm")
def _gemm(site: _Site) -> RowAxes:
    bias = site.broadcast(2 if site.node.op_type == "Gemm" else 6)
    return {} if site.axis else {0: int(bool(site.attribute("transA"))), **bias}


@_rule("Einsum")
def _einsum(site: _Site) -> RowAxes:
    operands, result = parse_equation(site.attribute("equation"), [*site.inputs.values()])
    label = result[site.axis]
    if any(labels.count(label) > 1 for labels in operands):
        return {}
    return {i: labels.index(label) for i, labels in enumerate(operands) if label in labels}


@_rule("RotaryEmbedding")
def _rotary_embedding(site: _Site) -> RowAxes:
    """The positions, or else the angles themselves, have a row for each token."""
    angles = [1] if site.node.domain else [3] if 3 in site.inputs else [1, 2]
    if site.axis != site.rank - 2 or any(site.inputs[i].rank < 2 for i in angles):
        return {}
    return {0: site.axis} | dict.fromkeys(angles, 1)


@_rule("Attention MultiHeadAttention")
def _queries(site: _Site) -> RowAxes:
    """A query may move to another row only if what it sees does not depend on its position."""
    node, inputs = site.node, site.inputs
    if node.domain:
        # ORT's own Attention projects the queries itself, along with the keys.
        mask, is_plain = 5, node.op_type != "Attention" and 1 in inputs and inputs[0].rank == 3
        is_plain &= 4 not in inputs or inputs[4].rank == 2
    else:
        mask, is_plain = 3, not any("window" in k and n >= 0 for k, n in node.attributes.items())
    if not is_plain or is_causal(node) or any(node.outputs[1:]) or max(inputs) > mask:
        return {}
    masks = {mask: inputs[mask].rank - 2} if mask in inputs else {}
    return {0: site.axis, **masks} if site.axis == site.rank - 2 else {}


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
