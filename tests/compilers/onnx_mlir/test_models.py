"""Whole graphs give ONNX Runtime's answers, by every route."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from tests.support import (
    assert_matches_ort,
    assert_same_outputs,
    compiled_session,
    graph,
    int64,
    model,
    node,
    ort_session,
    random,
    tensor,
)


def dense(weight, axis=1):
    nodes = [node("MatMul", "x w", "h"), node("Softmax", "h", "y", axis=axis)]
    return model(nodes, {"x": ["n", 24]}, "h y", {"w": weight})


def test_models_that_differ_slightly_live_side_by_side(route):
    weight = random(24, 24)
    nudged = weight.copy()
    nudged[13, 5] += 2
    other = model([node("Tanh", "x", "h"), node("Abs", "h", "y")], {"x": ["n", 24]}, "h y")
    models = [dense(weight), dense(nudged), dense(weight, axis=0), other]
    sessions = [compiled_session(source, **route) for source in models]
    feed = {"x": random(3, 24)}
    for source, session in zip(models, sessions, strict=True):
        assert_same_outputs(session.run(None, feed), ort_session(source).run(None, feed))


def test_one_session_serves_any_layout_size_and_thread(route):
    source = dense(random(24, 24))
    odd = np.frombuffer(b"." + random(2, 24).tobytes(), np.float32, offset=1).reshape(2, 24)
    arrays = [random(rows, 24) for rows in (8, 3, 1, 0, 37)]
    arrays += [odd, random(24, 5).T, random(6, 48)[::-2, ::2], np.broadcast_to(odd[0], (4, 24))]
    feeds = [{"x": x} for x in arrays] * 8
    session, reference = compiled_session(source, **route), ort_session(source)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: session.run(None, feed), feeds))
    for feed, outputs in zip(feeds, results, strict=True):
        assert_same_outputs(outputs, reference.run(None, feed))


def test_outputs_may_be_inputs_weights_and_views_of_each_other(route):
    nodes = [
        node("Mul", "x w", "y"),
        node("Reshape", "y flat", "y_flat"),
        node("Reshape", "x flat", "x_flat"),
        *(node("Identity", name, f"{name}_again") for name in "xyw"),
        node("Shape", "x", "shape"),
    ]
    outputs = "y y_flat x_flat x_again y_again w_again shape y"
    source = model(nodes, {"x": [3, 5]}, outputs, {"w": random(5), "flat": int64(-1)})
    feeds = [{"x": random(3, 5, seed=seed)} for seed in range(3)]
    session = compiled_session(source, optimize=False, **route)
    for feed, kept in zip(feeds, [session.run(None, feed) for feed in feeds], strict=True):
        assert_same_outputs(kept, ort_session(source).run(None, feed))


def test_a_feed_replaces_a_default(route):
    nodes = [node("MatMul", "x w", "y")]
    source = model(nodes, {"x": [2, 4], "w": [4, 3]}, "y", {"w": random(4, 3)})
    plain = {"x": random(2, 4)}
    assert_matches_ort(source, [plain, {**plain, "w": random(4, 3, seed=1)}, plain], **route)


def test_bodies_read_the_scopes_around_them(route):
    def body(*nodes):
        return graph(nodes, [], [tensor(nodes[-1].output[0], ["n"])])

    def choice(flag, output, first, second):
        return node("If", flag, output, then_branch=body(*first), else_branch=body(*second))

    inner = choice("q", "deep", [node("Mul", "mid t", "a")], [node("Sub", "mid x", "b")])
    outer = choice("p", "z", [node("Add", "t w", "mid"), inner], [node("Div", "t w", "c")])
    inputs = [tensor("x", ["n"]), tensor("p", [], bool), tensor("q", [], bool)]
    nodes = [node("Sin", "x", "t"), outer, node("Add", "z x", "y")]
    feeds = [
        {"x": random(3 + p), "p": np.array(bool(p)), "q": np.array(bool(q))}
        for p, q in np.ndindex(2, 2)
    ]
    source = model(nodes, inputs, "y", {"w": np.float32(3)})
    assert len(assert_matches_ort(source, feeds, left="If", **route).report().regions) == 6


def test_a_node_on_ort_in_one_arm_makes_no_cycle(route):
    nodes = [node("Cos", "x", "a"), node("Det", "a", "b"), node("Mul", "a b", "y")]
    assert_matches_ort(model(nodes, {"x": [3, 3]}, "y"), {"x": random(3, 3)}, left="Det", **route)


def test_sizes_that_depend_on_data_begin_a_new_stage(route):
    nodes = [
        node("Relu", "x", "a"),
        node("NonZero", "a", "where"),
        node("Gather", "x where", "kept"),
        node("ReduceSum", "kept", "total", keepdims=0),
        node("Unique", "a", "distinct"),
        node("Mul", "distinct total", "y"),
    ]
    feeds = [{"x": x} for x in (random(9), -abs(random(4)), abs(random(1)))]
    session = assert_matches_ort(model(nodes, {"x": ["n"]}, "kept y"), feeds, **route)
    assert [region.details["stages"] for region in session.report().regions] == [3]


def test_empty_tensors(route):
    nodes = [
        node("MatMul", "a b", "product"),
        node("Gemm", "a b bias", "dense"),
        node("Concat", "product tail", "joined", axis=0),
        node("ReduceSum", "product first", "sums"),
        node("ReduceMax", "a first", "peaks"),
        node("Unsqueeze", "a first", "lifted"),
        node("Transpose", "lifted", "turned"),
        node("Flatten", "turned", "flat", axis=2),
        node("Softmax", "flat", "shares"),
    ]
    inputs = {"a": ["m", "k"], "b": ["k", "n"], "tail": ["t", "n"]}
    constants = {"bias": random(1), "first": int64(0)}
    sizes = [(2, 3, 4, 1), (2, 0, 4, 1), (0, 3, 4, 2), (2, 3, 0, 1), (2, 3, 4, 0), (0, 0, 0, 0)]
    feeds = [{"a": random(m, k), "b": random(k, n), "tail": random(t, n)} for m, k, n, t in sizes]
    outputs = "product dense joined sums peaks shares"
    assert_matches_ort(model(nodes, inputs, outputs, constants), feeds, **route)


def test_dynamic_sizes_broadcast_even_under_one_name(route):
    nodes = [
        node("Sub", "a b", "gap"),
        node("Mul", "gap b", "y"),
        node("MatMul", "a b", "product"),
        node("Add", "a fixed", "z"),
    ]
    inputs = {"a": ["n", "m", 3, 3], "b": ["n", "m", 3, 3]}
    source = model(nodes, inputs, "y product z", {"fixed": random(5, 1, 3)})
    pairs = [((4, 5), (4, 5)), ((1, 5), (4, 1)), ((4, 1), (1, 1)), ((0, 5), (1, 5))]
    feeds = [{"a": random(*a, 3, 3), "b": random(*b, 3, 3, seed=1)} for a, b in pairs]
    assert_matches_ort(source, feeds[:3], **route)
    only_y = model(nodes[:2], inputs, "y")
    assert_matches_ort(only_y, feeds, **route)


class MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "a b c d mapped e f used g h".split()]  # noqa: SIM905


def bytes_in_use():
    ask = ctypes.CDLL(None).mallinfo2
    ask.restype = MallocInfo
    info = ask()
    return info.used + info.mapped


@pytest.mark.onnx_mlir
def test_a_hundred_thousand_runs_leak_nothing(real):
    nodes = [
        node("MatMul", "x w", "h"),
        node("ArgMax", "h", "best", axis=1),
        node("Gather", "w best", "y"),
        node("Reshape", "y flat", "z"),
    ]
    source = model(nodes, {"x": ["n", 8]}, "h y z", {"w": random(8, 8), "flat": int64(-1)})
    feed = {"x": random(4, 8)}
    session = assert_matches_ort(source, feed, threads=1, **real)
    before = bytes_in_use()
    for _ in range(100_000):
        session.run(None, feed)
    assert bytes_in_use() - before < 100_000


@pytest.mark.onnx_mlir
def test_om_pyrt_gives_the_same_bits(real, real_om_pyrt):
    source, feed = dense(random(24, 24)), {"x": random(70, 24)}
    native, hosted = (compiled_session(source, **o).run(None, feed) for o in (real, real_om_pyrt))
    np.testing.assert_array_equal(native, hosted)


def test_a_shape_may_pass_through_int32_as_tensorflow_exports_it(route):
    nodes = [
        *(node("Shape", "x", "sizes"), node("Cast", "sizes", "narrow", to=6)),
        node("Slice", "narrow zero one", "rows"),
        *(
            node("Concat", "rows rest", "target32", axis=0),
            node("Cast", "target32", "target", to=7),
        ),
        *(node("Tanh", "x", "a"), node("Reshape", "a target", "b"), node("Abs", "b", "y")),
    ]
    constants = {"zero": int64(0), "one": int64(1), "rest": np.array([2, 3], np.int32)}
    source = model(nodes, {"x": ["n", 6]}, "y", constants)
    feeds = [{"x": random(rows, 6)} for rows in (1, 4)]
    assert_matches_ort(source, feeds, compile_timeout=60, optimize=False, **route)


@pytest.mark.parametrize("op_type", ["Add", "Sub"])
def test_adding_one_is_not_taken_for_adding_a_row(route, op_type):
    nodes = [
        *(
            node("Tanh", "x", "a"),
            node(op_type, "a one", "b"),
            node("Concat", "a row", "c", axis=0),
        ),
        *(node("Shape", "b", "b_shape"), node("Shape", "c", "c_shape")),
        *(node("Expand", "row b_shape", "y"), node("Expand", "row c_shape", "z")),
        node("Mul", "b b", "squares"),
        node("Shape", "a", "rows", end=1),
        *(node("Add", "rows more", "longer"), node("Concat", "longer six", "grown", axis=0)),
        *(node("Expand", "row grown", "d"), node("Shape", "d", "d_shape")),
        node("Expand", "row d_shape", "e"),
    ]
    constants = {"one": np.float32(1 if op_type == "Add" else -1), "row": random(1, 6)}
    constants |= {"more": int64(1), "six": int64(6)}
    source = model(nodes, {"x": ["n", 6]}, "c d e y z squares", constants)
    assert_matches_ort(source, {"x": random(4, 6)}, optimize=False, **route)


def test_a_constant_with_more_axes_does_not_mix_up_the_sizes(route):
    nodes = [
        *(node("Tanh", "x", "a"), node("Add", "a bias", "b"), node("Abs", "a", "c")),
        *(node("Shape", "b", "b_shape"), node("Expand", "bias b_shape", "y")),
        *(node("Shape", "c", "c_shape"), node("Expand", "bias c_shape", "z")),
    ]
    source = model(nodes, {"x": ["n", "m"]}, "b c y z", {"bias": random(3, 1, 1) / 9})
    assert_matches_ort(source, {"x": random(4, 6)}, optimize=False, **route)


def test_a_shape_may_have_a_part_that_is_an_input(route):
    nodes = [
        *(node("Tanh", "x", "a"), node("Shape", "a", "rows", end=1)),
        *(node("Concat", "rows rest", "target", axis=0), node("Reshape", "a target", "y")),
    ]
    source = model(nodes, [tensor("x", ["n", "m"]), tensor("rest", [1], np.int64)], "y")
    assert_matches_ort(source, {"x": random(4, 6), "rest": int64(-1)}, optimize=False, **route)


def test_the_last_part_of_a_split_may_be_empty(route):
    source = model([node("Split", "x", "a b c", num_outputs=3)], {"x": ["n"]}, "a b c")
    assert_matches_ort(source, [{"x": random(2)}, {"x": random(7)}], **route)


def test_normalizing_no_rows_beside_other_work_is_an_error_and_no_crash(route):
    nodes = [node("RMSNormalization", "x scale", "y"), node("Tanh", "scale", "z")]
    source = model(nodes, {"x": [3, "n", "m"], "scale": [4]}, "y z", opset=23)
    session = assert_matches_ort(source, {"x": random(3, 2, 4), "scale": random(4)}, **route)
    with pytest.raises(Fail, match="cannot take the mean of nothing"):
        session.run(None, {"x": random(3, 0, 4), "scale": random(4)})
