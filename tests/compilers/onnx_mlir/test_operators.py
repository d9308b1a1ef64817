"""Rules for operators, at the edges that ONNX's own tests leave out."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from omep.compilers.onnx_mlir.lowering import survey
from omep.graph.model import DType, TensorType
from omep.graph.onnx_io import from_model
from tests.compilers.embedded.expressions import follows_recent_ort
from tests.support import assert_matches_ort, int64, model, node, random, tensor

EDGES = np.float32([np.nan, np.inf, -np.inf, 0, 1e-4, -1e-4, 0.5, -2.5, 1, 30, -30, 200, -200, 1e9])


def side_by_side(cases, inputs, opset=18):
    """A case is an op type, its inputs (names, or constants) and its attributes."""
    nodes, constants = [], {}
    for number, (op_type, operands, attributes) in enumerate(cases):
        names = [o if isinstance(o, str) else f"c{number}_{i}" for i, o in enumerate(operands)]
        constants |= {n: o for n, o in zip(names, operands, strict=True) if not isinstance(o, str)}
        count = {"Split": 2, "TopK": 2}.get(op_type, 1)
        outputs = [f"{op_type}{number}_{i}" for i in range(count)]
        nodes.append(node(op_type, names, outputs, **attributes))
    return model(nodes, inputs, [name for n in nodes for name in n.output], constants, opset)


def test_nan_passes_through_minima_and_maxima(route):
    low, high = np.float32(-1), np.float32(2)
    cases = [
        ("Relu", ["a"], {}),
        ("Clip", ["a", low, high], {}),
        *((op, pair, {}) for op in ("Min", "Max") for pair in ("ab", ["a", low], [high, "b"])),
    ]
    a, b = np.repeat(EDGES, len(EDGES)), np.tile(EDGES, len(EDGES))
    feeds = [{"a": a[:length], "b": b[:length]} for length in (1, 5, len(a))]
    assert_matches_ort(side_by_side(cases, {"a": ["n"], "b": ["n"]}), feeds, **route)


FUNCTIONS = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid "
    "HardSwish LeakyRelu Log Mish Reciprocal Round Selu Shrink Sigmoid Sign Sin Sinh Softplus "
    "Softsign Sqrt Tan Tanh ThresholdedRelu"
)


def test_functions_at_extreme_arguments(route):
    cases = [(op_type, ["x"], {}) for op_type in FUNCTIONS.split()]
    source = side_by_side(cases, {"x": ["n"]}, opset=20)
    assert_matches_ort(source, {"x": np.tile(EDGES, 5)}, optimize=False, **route)


def test_vector_loops_stay_inside_short_inputs(route):
    cases = [
        *((op, ["x"], {}) for op in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2")),
        *(("ReduceMean", ["x", int64(*axes)], {}) for axes in ([0], [1], [2], [1, 2])),
        *((op, ["x"], {"axis": axis}) for op in ("Softmax", "LpNormalization") for axis in (0, 2)),
        ("MatMul", ["x", random(1, 4, 5)], {}),
        ("MatMul", ["x", random(4, 19)], {}),
        ("MatMul", ["x", random(4)], {}),
        ("LayerNormalization", ["x", random(4)], {}),
        ("Transpose", ["x"], {}),
        ("Transpose", ["x"], {"perm": [1, 0, 2]}),
        ("Tile", ["x", int64(2, 1, 3)], {}),
        ("CumSum", ["x", np.int64(1)], {}),
    ]
    sizes = itertools.product((1, 2, 3, 9), (1, 2, 3, 5, 16, 33, 130))
    feeds = [{"x": random(n, m, 4)} for n, m in sizes]
    assert_matches_ort(side_by_side(cases, {"x": ["n", "m", 4]}), feeds, atol=1e-4, **route)


@follows_recent_ort
def test_casts_between_types(route):
    types = [DType[name] for name in "BOOL FLOAT32 FLOAT64 INT8 INT64 UINT8 UINT32".split()]  # noqa: SIM905
    cases = [("Cast", [a.name], {"to": b.value}) for a, b in itertools.permutations(types, 2)]
    numbers = np.maximum(30 * random(150), 0)
    feed = {dtype.name: numbers.astype(dtype.numpy) for dtype in types}
    inputs = [tensor(name, ["n"], array.dtype) for name, array in feed.items()]
    assert_matches_ort(side_by_side(cases, inputs), feed, **route)


def test_long_tensors_of_bools(route):
    cases = [
        *((op, "ab", {}) for op in ("And", "Or", "Xor", "Equal")),
        ("Not", "a", {}),
        ("Where", "axx", {}),
        ("Where", ["a", "x", np.float32(2)], {}),
        ("Concat", "ab", {"axis": 1}),
        ("Transpose", "a", {}),
        ("Expand", ["a", int64(2, 1, 1)], {}),
        ("Slice", ["a", int64(1), int64(3)], {}),
        ("Gather", ["a", int64(2, 0)], {}),
        ("Trilu", "a", {}),
        ("IsNaN", "x", {}),
        ("Greater", ["x", np.float32(0)], {}),
    ]
    x = random(32, 128)
    feed = {"x": x, "a": x > 0, "b": random(32, 128, seed=1) > 0}
    assert_matches_ort(side_by_side(cases, feed), feed, **route)


def test_softmax_of_far_apart_values(route):
    source = side_by_side([(op, ["x"], {}) for op in ("Softmax", "LogSoftmax")], {"x": ["n", 3]})
    x = np.float32([[0, -200, 200], [-np.inf, 0, 1], [-3e38, -3e38, -3e38]])
    assert_matches_ort(source, {"x": x}, **route)


@pytest.mark.parametrize("opset", [9, 12, 25])
def test_old_and_new_opsets_keep_their_meaning(route, opset):
    cases = [
        *((op, ["x"], {"axis": 1}) for op in ("Softmax", "LogSoftmax", "Hardmax")),
        ("Softmax", ["x"], {}),
        ("Cast", ["x"], {"to": 7}),
        ("Flatten", ["x"], {"axis": 2}),
        ("Dropout", ["x"], {}),
    ]
    if opset < 13:
        cases += [
            ("ReduceSum", ["x"], {"axes": [1], "keepdims": 0}),
            ("ReduceMean", ["x"], {"axes": [0, 2]}),
            ("Unsqueeze", ["x"], {"axes": [0, 3]}),
            ("Split", ["x"], {"axis": 1, "split": [1, 2]}),
        ]
    if opset < 10:
        cases += [
            ("Slice", ["x"], {"starts": [1], "ends": [-1], "axes": [2]}),
            ("Pad", ["x"], {"pads": [0, 1, 0, 2, 0, 0, 1, 0], "value": 1.5}),
            ("Clip", ["x"], {"min": -0.5}),
            ("TopK", ["x"], {"k": 2}),
            ("Upsample", ["x", np.float32([1, 1, 2, 1.5])], {}),
        ]
    source = side_by_side(cases, {"x": ["n", 3, 4, "w"]}, opset)
    assert_matches_ort(source, {"x": 3 * random(2, 3, 4, 5)}, optimize=False, **route)


def test_slices_of_every_reach(route):
    far = 2**63 - 1
    bounds = [(1, far), (-2, 3), (2, 1), (-far, -1), (7, 9), (-1, -far), (9, 0), (-9, -20)]
    cases = [
        ("Slice", ["x", int64(start), int64(end), int64(0), int64(step)], {})
        for (start, end), step in itertools.product(bounds, (1, 2, -1, -3))
        if end != far or step > 0
    ]
    cases += [("Slice", ["x", "start", "end", int64(0), int64(step)], {}) for step in (2, -1)]
    inputs = [tensor("x", ["n"]), tensor("start", [1], np.int64), tensor("end", [1], np.int64)]
    feeds = [
        {"x": random(length), "start": int64(start), "end": int64(end)}
        for length, (start, end) in itertools.product((0, 1, 2, 8), bounds[1:])
    ]
    assert_matches_ort(side_by_side(cases, inputs), feeds, **route)


def test_windows_over_images_of_any_size(route):
    kernel, square = random(4, 2, 3, 3), {"kernel_shape": [3, 3], "strides": [2, 2]}
    nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    cases = [
        ("Conv", ["x", kernel, random(4)], {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
        ("Conv", ["x", kernel], {"auto_pad": "SAME_LOWER", "strides": [2, 3]}),
        ("Conv", ["x", kernel[:, :1]], {"group": 2, "dilations": [2, 1], "pads": [1] * 4}),
        ("Conv", ["x", kernel[..., :1, :1]], {}),
        ("ConvTranspose", ["x", kernel[:2]], {"strides": [2, 2], "pads": [1] * 4}),
        ("MaxPool", ["x"], {**square, "pads": [1] * 4}),
        ("MaxPool", ["x"], {**square, "ceil_mode": 1}),
        ("AveragePool", ["x"], {**square, "ceil_mode": 1}),
        ("AveragePool", ["x"], {**square, "pads": [1] * 4, "count_include_pad": 1}),
        ("AveragePool", ["x"], {**square, "auto_pad": "SAME_UPPER"}),
        ("GlobalAveragePool", ["x"], {}),
        ("Resize", ["x", "", np.float32([1, 1, 0.7, 2.5])], nearest),
        ("Resize", ["x", "", np.float32([1, 1, 2, 3])], {}),
        ("Pad", ["x", int64(0, 0, 2, 1, 0, 0, 0, 2)], {"mode": "reflect"}),
    ]
    feeds = [{"x": random(n, 2, h, w)} for n, h, w in ((1, 3, 3), (2, 8, 5), (3, 7, 70))]
    source = side_by_side(cases, {"x": ["n", 2, "h", "w"]})
    assert_matches_ort(source, feeds, **route)


@pytest.mark.parametrize("shape", [(3, 4, 4, 8), ("n", 4, "h", "w")])
def test_normalizations_with_a_scale_for_each_channel(route, shape):
    scale, bias = random(4), random(4, seed=1)
    constants = {"scale": scale, "bias": bias, "plane": int64(2, 3), "tiny": np.float32(1e-5)}
    constants |= {"column": scale.reshape(4, 1, 1), "variance": abs(bias)}
    nodes = [
        node("GroupNormalization", "x scale bias", "groups", num_groups=2),
        node("InstanceNormalization", "x scale bias", "instances"),
        node("BatchNormalization", "x scale bias bias variance", "batches"),
        node("ReduceMean", "x plane", "mean"),
        node("Sub", "x mean", "gap"),
        node("Mul", "gap gap", "square"),
        node("ReduceMean", "square plane", "spread"),
        node("Add", "spread tiny", "safe"),
        node("Sqrt", "safe", "deviation"),
        node("Div", "gap deviation", "unit"),
        node("Mul", "unit column", "spelled"),
    ]
    source = model(nodes, {"x": shape}, "groups instances batches spelled", constants, opset=21)
    shapes = [(3, 4, 4, 8)] + [(1, 4, 3, 3), (2, 4, 16, 5)] * ("n" in shape)
    assert_matches_ort(source, [{"x": random(*shape)} for shape in shapes], **route)


def test_attention_with_computed_shapes_is_one_stage(route):
    nodes = [
        node("Shape", "x", "lead", end=2),
        node("Concat", "lead heads", "split", axis=0),
        node("Reshape", "x split", "parts", allowzero=1),
        node("Transpose", "parts", "q", perm=[0, 2, 1, 3]),
        node("Transpose", "parts", "k", perm=[0, 2, 3, 1]),
        node("MatMul", "q k", "scores"),
        node("Gather", "lead one", "length"),
        node("Range", "zero length one", "places"),
        node("Unsqueeze", "places last", "column"),
        node("LessOrEqual", "places column", "seen"),
        node("Where", "seen scores never", "masked"),
        node("Softmax", "masked", "weights"),
        node("MatMul", "weights q", "mixed"),
        node("Transpose", "mixed", "back", perm=[0, 2, 1, 3]),
        node("Reshape", "back merged", "joined"),
        node("LayerNormalization", "joined scale", "y"),
    ]
    constants = {
        "heads": int64(-1, 4),
        "merged": int64(0, 0, -1),
        "last": int64(-1),
        "zero": np.int64(0),
        "one": np.int64(1),
        "never": np.float32(-np.inf),
        "scale": random(12),
    }
    feeds = [{"x": random(batch, length, 12)} for batch, length in ((1, 1), (2, 5), (3, 33))]
    source = model(nodes, {"x": ["b", "s", 12]}, "y", constants)
    session = assert_matches_ort(source, feeds, **route)
    assert [region.details["stages"] for region in session.report().regions] == [1]


@pytest.mark.parametrize(
    ("case", "given", "reason"),
    [
        (("Det", ["x"], {}), random(2, 2), "does not support Det"),
        (("Add", ["x", "x"], {}), np.uint8([1]), "does not support Add on uint8"),
        (("Neg", ["x"], {}), np.float16([1]), "float16"),
        (("Neg", ["x"], {}), None, "rank of an input is unknown"),
        (("Neg", ["x"], {"domain": "com.example"}), random(1), "domain com.example"),
        (("Unsqueeze", ["x", "x"], {}), int64(0), "axes must be constant"),
        (("Gather", ["x", int64(2)], {}), random(2), "out of range"),
        (("Pad", ["x", int64(1, 1)], {"mode": "wrap"}), random(2), "mode=wrap"),
        (("GridSample", ["x", "x"], {}), random(1, 2, 2, 2), "padding_mode=zeros"),
    ],
)
def test_a_refusal_gives_its_reason(case, given, reason):
    source = side_by_side([case], {"x": given}, opset=20)
    assert reason in survey(from_model(source)).refusals[0]


def test_nodes_after_a_refused_one_keep_their_ranks():
    nodes = [node("Reshape", "x s", "a"), node("Det", "a", "b"), node("Neg", "b", "y")]
    found = from_model(model(nodes, {"x": ["n"], "s": int64(2, 2, 2)}, "y"))
    unranked = {name: TensorType(DType.FLOAT32, None) for name in "aby"}
    assert list(survey(replace(found, types={**found.types, **unranked})).refusals) == [1]


def test_integer_products_with_a_zero_point_for_each_column(route):
    x, weights = (random(*shape).view(np.uint8) for shape in ((2, 3, 2), (8, 1)))
    case = ("MatMulInteger", ["x", weights, np.uint8(7), weights[0]], {})
    assert_matches_ort(side_by_side([case], {"x": x}), {"x": x}, **route)


def test_a_refused_node_proves_nothing_about_sizes():
    nodes = [node("Relu", "x", "a"), node("Conv", "a w bias", "y")]
    source = model(nodes, {"x": [1, "c", 5]}, "y", {"w": random(2, 3, 1), "bias": random(7)})
    found = survey(from_model(source))
    assert list(found.refusals) == [1]
    assert found.types["a"].shape == (1, None, 5)
