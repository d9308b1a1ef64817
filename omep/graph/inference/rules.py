"""The shapes that ORT's kernels give, for operators whose schemas do not tell."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from omep.graph.model import Graph, Node, TensorType

_Shape = tuple[int | None, ...]

_KEEP_RANK = frozenset(
    {"CenterCropPad", "Conv", "ConvInteger", "ConvTranspose", "MaxUnpool", "Pad", "QLinearConv"}
)


def results_by_rule(
    node: Node, graph: Graph, given: Mapping[str, TensorType]
) -> dict[str, TensorType]:
    known = [given.get(name) for name in node.inputs]
    if not known or known[0] is None or known[0].shape is None:
        return {}
    first = tuple(size if isinstance(size, int) else None for size in known[0].shape)
    shapes: Sequence[_Shape] = ()
    if node.domain == "ai.onnx.ml":
        shapes = _classical_shapes(node, first)
    elif (node.domain, node.op_type) == ("com.microsoft", "CDist"):
        shapes = [(*first[:1], None)]
    elif node.domain == "" and (shape := _shape(node, first, known)) is not None:
        shapes = [shape]
    return {
        name: TensorType(graph.types[name].dtype, shape)
        for name, shape in zip(node.outputs, shapes, strict=False)
        if name in graph.types
    }


def _classical_shapes(node: Node, x: _Shape) -> Sequence[_Shape]:
    """These operators take a vector for a batch of one."""
    rows = x[0] if len(x) > 1 else 1
    match node.op_type:
        case "Scaler" | "Imputer" | "Normalizer":
            return [x]
        case "LinearRegressor":
            return [(rows, node.attributes.get("targets", 1))]
        case "TreeEnsembleRegressor":
            return [(rows, node.attributes.get("n_targets"))]
        case "SVMRegressor":
            return [(rows, 1)]
        case "FeatureVectorizer":
            return [(rows, sum(node.attributes.get("inputdimensions", ())))]
        case "SVMClassifier" | "TreeEnsembleClassifier":
            return [(rows,), (rows, None)]
        case "ArrayFeatureExtractor":
            return [(*(x[:-1] or (1,)), None)]
    return ()


def _shape(node: Node, x: _Shape, inputs: Sequence[TensorType | None]) -> _Shape | None:
    match node.op_type:
        case "STFT" if x:
            length = _length(inputs, 2)
            if length is not None and node.attributes.get("onesided", 1):
                length = length // 2 + 1
            return x[0], None, length, 2
        case "HannWindow" | "HammingWindow" | "BlackmanWindow":
            return (None,)
        case "MelWeightMatrix":
            return None, None
        case "Unsqueeze" if count := _length(inputs, 1):
            return (None,) * (len(x) + count)
        case "Squeeze" if count := _length(inputs, 1):
            return (None,) * (len(x) - count)
        case name if name.startswith("Reduce") and node.attributes.get("keepdims", 1):
            return (None,) * len(x)
        case name if name.startswith("Reduce") and _length(inputs, 1) == 1:
            return (None,) * (len(x) - 1)
        case name if name in _KEEP_RANK:
            return (None,) * len(x)
    return None


def _length(inputs: Sequence[TensorType | None], position: int) -> int | None:
    """Of an input that is a vector of static length."""
    known = inputs[position] if position < len(inputs) else None
    shape = known.shape if known else None
    return shape[0] if shape and len(shape) == 1 and isinstance(shape[0], int) else None
