"""What follows a node that stays on ONNX Runtime is compiled all the same."""

import numpy as np
import onnx
import pytest

from tests import support
from tests.support import int64, node, random, tensor

ML, MICROSOFT = "ai.onnx.ml", "com.microsoft"
#: ONNX Runtime cannot tell the rank of "x", which only repeats the input "raw".
UNRANKING = [
    node("Shape", "raw", "sizes"),
    node("Abs", "sizes", "same"),
    node("Size", "sizes", "rank"),
    node("Unsqueeze", "rank zero", "end"),
    node("Slice", "same zero end", "shape"),
    node("Reshape", "raw shape", "x"),
]


def model_of(nodes, results, constants=None):
    """The nodes read "x", a matrix of 6 columns. A Neg follows each of the results."""
    negations = [node("Neg", [name], [f"-{name}"]) for name in results.split()]
    constants = {"zero": int64(0), **(constants or {})}
    outputs = [n.output[0] for n in negations]
    return support.model([*UNRANKING, *nodes, *negations], {"raw": ["n", 6]}, outputs, constants)


def check(nodes, results, constants=None, left=None):
    feeds = [{"raw": random(rows, 6)} for rows in (1, 5)]
    model = model_of(nodes, results, constants)
    left = left or {n.op_type for n in nodes}
    support.assert_matches_ort(model, feeds, left=left, optimize=False)


def test_onnx_runtime_alone_loses_the_rank():
    assert support.ort_session(model_of([], "x"), optimize=False).get_outputs()[0].shape == []


def test_classical_operators():
    six, tree = [0.5] * 6, {"nodes_treeids": [0], "nodes_nodeids": [0], "nodes_featureids": [0]}
    tree |= {"nodes_modes": ["LEAF"], "nodes_values": [0.0]}
    tree |= {"nodes_truenodeids": [0], "nodes_falsenodeids": [0], "n_targets": 2}
    tree |= {f"target_{key}": [0] for key in ("treeids", "nodeids", "ids")}
    nodes = [
        node("Scaler", "x", "a", domain=ML, scale=six, offset=six),
        node("Imputer", "a", "b", domain=ML, imputed_value_floats=six),
        node("Normalizer", "b", "c", domain=ML, norm="L2"),
        node("LinearRegressor", "c", "d", domain=ML, coefficients=six * 2, targets=2),
        node(
            "SVMRegressor", "x", "e", domain=ML, coefficients=six, rho=[0.0], kernel_params=six[:3]
        ),
        node("TreeEnsembleRegressor", "x", "f", domain=ML, target_weights=[1.0], **tree),
        node("FeatureVectorizer", "x d", "g", domain=ML, inputdimensions=[6, 2]),
        node("ArrayFeatureExtractor", "x zero", "h", domain=ML),
        node("Binarizer", "x", "i", domain=ML),
    ]
    check(nodes, "a b c d e f g h i")


def test_operators_of_onnx_runtime():
    nodes = [
        node("CDist", "x centres", "a", domain=MICROSOFT),
        node("Inverse", "square", "b", domain=MICROSOFT),
    ]
    product = [node("Transpose", "x", "t"), node("Gemm", "t x eye", "square")]
    constants = {"centres": random(4, 6), "eye": np.eye(6, dtype=np.float32)}
    check([*product, *nodes], "a b", constants, left="CDist Inverse")


def test_a_spectrum_of_a_matrix_of_signals():
    constants = {"step": np.int64(1), "window": np.ones(4, np.float32)}
    check([node("STFT", "x step window", "a")], "a", constants)


def test_sequences():
    nodes = [
        node("SplitToSequence", "x", "columns", axis=1, keepdims=0),
        node("SequenceAt", "columns first", "a"),
        node("SequenceEmpty", [], "none"),
        node("SequenceInsert", "none a", "one"),
        node("ConcatFromSequence", "one", "b", axis=-1, new_axis=1),
        node("SequenceConstruct", "x b", "both"),
        node("ConcatFromSequence", "both", "c", axis=1),
    ]
    check(nodes, "a b c", {"first": np.int64(0)})


def branch(op_type, inputs, **attributes):
    result = f"{op_type} result"
    return support.graph(
        [node(op_type, inputs, [result], **attributes)], [], [tensor(result, None)]
    )


def loop(op_type, inputs, **attributes):
    nodes = [node(op_type, inputs, "after", **attributes), node("Identity", "go", "again")]
    given = [tensor("i", [], np.int64), tensor("go", [], bool), tensor("before", None)]
    body = support.graph(nodes, given, [tensor("again", [], bool), tensor("after", None)])
    return node("Loop", ["count", "", "x"], "looped", body=body)


CHOICES = [
    node("ReduceSum", "x", "total", keepdims=0),
    node("Cast", "total", "at_run", to=onnx.TensorProto.BOOL),
    node("Cast", "rank", "always", to=onnx.TensorProto.BOOL),
]


def test_branches_and_loops():
    grown, same = branch("Concat", "x x", axis=1), branch("Abs", "x")
    nodes = [
        node("If", "at_run", "a", then_branch=grown, else_branch=same),
        node("If", "always", "b", then_branch=branch("Unsqueeze", "x zero"), else_branch=same),
        loop("Concat", "before x", axis=1),
    ]
    model = model_of([*CHOICES, *nodes], "a b looped", {"count": np.int64(2)})
    assert reasons(model, "Neg") == []


def reasons(model, op_type):
    """Why such nodes stay on ONNX Runtime, whose answers the session gives."""
    session, feed = support.provider_session(model, optimize=False), {"raw": random(5, 6)}
    support.assert_same_outputs(session.run(None, feed), support.ort_session(model).run(None, feed))
    return [left.reason for left in session.report().left_on_ort if left.op_type == op_type]


@pytest.mark.parametrize("name", ["first", "second"])
def test_the_report_names_the_node_that_lost_a_rank(name):
    """The second model has the first one's plan in the cache."""
    deeper, same = branch("Unsqueeze", "x zero"), branch("Abs", "x")
    nodes = [
        node("If", "at_run", "a", name=name, then_branch=deeper, else_branch=same),
        node("Exp", "a", "b"),
        loop("Unsqueeze", "before zero"),
    ]
    model = model_of([*CHOICES, *nodes], "b looped", {"count": np.int64(2)})
    assert sorted(reasons(model, "Neg")) == [
        f"the rank of an input is unknown: If '{name}' lost it",
        "the rank of an input is unknown: Loop 'looped' lost it",
    ]


def test_the_report_names_an_input_without_a_shape():
    model = support.model([node("Abs", "raw", "a"), node("Neg", "a", "y")], {"raw": None}, "y")
    assert reasons(model, "Neg") == ["the rank of an input is unknown: 'raw' has no declared shape"]
