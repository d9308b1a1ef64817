"""Models as people really save them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from omep.graph.model import DType, TensorType
from omep.partition import limits
from omep.provider.external_data import ExternalData
from tests import support
from tests.provider import models
from tests.support import assert_matches_ort, node, random, tensor


def dense(opset=18, dtype=np.float32, shape=("n", 24)):
    nodes = [node("MatMul", "x w", "h"), node("Add", "h b", "z"), node("Softmax", "z", "y")]
    weights = {"w": random(24, 10, dtype=dtype) / 4, "b": random(10, dtype=dtype)}
    return support.model(nodes, [tensor("x", shape, dtype)], "y", weights, opset)


def opsets_that_ort_opens():
    for opset in range(7, onnx.defs.onnx_opset_version() + 1):
        try:
            support.ort_session(dense(opset))
        except Exception:
            return
        yield opset


def test_every_opset():
    opsets = list(opsets_that_ort_opens())
    assert opsets[-1] >= 23
    for opset in opsets:
        report = assert_same_whoever_runs_it(dense(opset), {"x": random(3, 24)})
        assert not report.left_on_ort or opset > 27


def assert_same_whoever_runs_it(model, feed, **tolerances):
    session = support.provider_session(model)
    wanted = support.ort_session(model).run(None, feed)
    support.assert_same_outputs(session.run(None, feed), wanted, **tolerances)
    assert all(left.reason for left in session.report().left_on_ort)
    return session.report()


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 2e-3), (np.float64, 1e-12)])
def test_other_floats(dtype, tolerance):
    feed = {"x": random(3, 24, dtype=dtype)}
    assert_same_whoever_runs_it(dense(dtype=dtype), feed, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", ["a b.onnx", "модель 模型 $(x) 'q'.onnx"])
def test_external_data_and_odd_paths(tmp_path, name):
    folder = tmp_path / name.removesuffix(".onnx")
    folder.mkdir()
    onnx.save(
        models.classifier(), folder / name, save_as_external_data=True, location=f"{name}.data"
    )
    models.check(support.compiled_session(folder / name))
    options = {"cache_dir": folder / "cache", "dump_dir": folder / "dump"}
    models.check(support.compiled_session(folder / name, **options))


def test_bodies_that_look_alike_read_the_external_data_of_the_model(tmp_path):
    def branch(op_type):
        nodes = [node(op_type, "x w", "inner"), node("Floor", "inner", "result")]
        return support.graph(nodes, {}, {"result": [400]})

    choice = node("If", "flag", "y", then_branch=branch("Add"), else_branch=branch("Sub"))
    model = support.model([choice], {"x": [400], "flag": np.bool_(True)}, "y", {"w": random(400)})
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="data")
    feeds = [{"x": random(400, seed=1), "flag": np.array(flag)} for flag in (True, False)]
    session = assert_matches_ort(
        tmp_path / "model.onnx", feeds, left="If Floor", exclude_ops="Floor"
    )
    assert (session.report().compiled_nodes, len(session.report().left_on_ort)) == (2, 3)


def test_external_data_is_read_only_from_the_folder_of_the_model(tmp_path):
    (tmp_path / "model").mkdir()
    for path in (tmp_path / "outside", tmp_path / "model" / "inside"):
        path.write_bytes(bytes(8))
    data, pair = ExternalData(str(tmp_path / "model" / "m.onnx")), TensorType(DType.INT32, (2,))
    assert data.tensor(pair, 0, "inside").tolist() == [0, 0]
    assert data.tensor(pair, 4, "inside") is None
    assert data.tensor(pair, 0, "../outside") is None


def test_a_model_over_two_gigabytes(tmp_path):
    """Its table is a sparse file, and more than 2**31 bytes in one tensor."""
    rows, width = 2**19 + 8, 1024
    model = support.model([node("Gather", "table ids", "y")], {"ids": support.int64(0, 0)}, "y")
    table = model.graph.initializer.add(name="table", data_type=1, dims=[rows, width])
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    with (tmp_path / "table.bin").open("wb") as file:
        file.seek((rows - 1) * width * 4)
        file.write(random(width).tobytes())
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    session = support.compiled_session(tmp_path / "model.onnx")
    (found,) = session.run(None, {"ids": support.int64(rows - 1, 0)})
    np.testing.assert_array_equal(found, [random(width), np.zeros(width)])


@pytest.mark.parametrize("suffix", ["onnx", "ort"])
def test_a_model_that_ort_has_optimised(tmp_path, suffix):
    nodes = [
        node("Conv", "x k", "features"),
        node("Relu", "features", "active"),
        node("Flatten", "active", "flat"),
        node("Gemm", "flat w", "scores"),
        node("Tanh", "scores", "bounded"),
        node("Exp", "bounded", "y"),
    ]
    weights = {"k": random(16, 8, 3, 3) / 8, "w": random(64, 5) / 8}
    model = support.model(nodes, {"x": [1, 8, 4, 4]}, "y", weights)
    settings = support.session_options()
    settings.optimized_model_filepath = str(tmp_path / f"saved.{suffix}")
    onnxruntime.InferenceSession(model.SerializeToString(), settings, [support.CPU])
    report = assert_same_whoever_runs_it(tmp_path / f"saved.{suffix}", {"x": random(1, 8, 4, 4)})
    assert "FusedGemm" in str(report)
    assert report.regions


@pytest.mark.parametrize("ir_version", [3, 10])
def test_initializers_listed_as_inputs(ir_version):
    model = dense(opset=8)
    model.ir_version = ir_version
    model.graph.input.extend([tensor("w", [24, 10]), tensor("b", [10])])
    assert_matches_ort(model, {"x": random(3, 24)})


def test_local_functions_are_compiled_once_they_are_inlined(monkeypatch):
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
    square = helper.make_function(
        "local", "Square", ["a"], ["b"], [node("Mul", "a a", "b")], opsets
    )
    body = [node("Square", "a", "s", domain="local"), node("Neg", "s", "b")]
    outer = helper.make_function("local", "Outer", ["a"], ["b"], body, opsets)
    nodes = [node("Tanh", "x", "t"), node("Outer", "t", "y", domain="local")]
    model = support.model(nodes, {"x": ["n"]}, {"y": ["n"]}, functions=[square, outer])
    assert len(assert_matches_ort(model, {"x": random(9)}).report().regions) == 1


def test_an_operator_that_ort_expands_late():
    nodes = [node("Neg", "x", "a"), node("Mish", "a", "b"), node("Abs", "b", "y")]
    model = support.model(nodes, {"x": ["n"]}, "y")
    session = support.provider_session(model, exclude_ops="Mish")
    feed = {"x": random(9)}
    support.assert_same_outputs(session.run(None, feed), support.ort_session(model).run(None, feed))
    assert {"Neg", "Abs"} <= {n.op_type for r in session.report().regions for n in r.nodes}


def test_sequences_and_strings_stay_on_ort():
    nodes = [
        node("Neg", "x", "negated"),
        node("SequenceConstruct", "x negated", "pair"),
        node("SequenceLength", "pair", "count"),
        node("Abs", "count", "y"),
        node("Concat", "words words", "twice", axis=0),
    ]
    inputs = [tensor("x", [3]), tensor("words", [2], object)]
    model = support.model(nodes, inputs, "pair y twice")
    feed = {"x": random(3), "words": np.array(["a", "ü"], object)}
    assert_matches_ort(model, feed, left="SequenceConstruct SequenceLength Concat")


@pytest.mark.parametrize("shape", [(24,), (3, 24), (2, 3, 24)])
def test_no_shape_information(shape):
    assert_same_whoever_runs_it(dense(shape=None), {"x": random(*shape)})


def test_names_are_only_ever_text(tmp_path):
    x, w, y = '*/ #error "x\n', "%s%n $(false) `false`", "../y\\ ü"
    model = support.model(
        [node("Mul", [x, w], [y], name='"); //')], {x: [20]}, [y], {w: random(20)}
    )
    assert_matches_ort(model, {x: random(20, seed=1)}, dump_dir=tmp_path / "dump")
    assert [path.name for path in tmp_path.iterdir()] == ["dump"]


def test_past_the_limit_of_nodes_a_model_stays_on_ort():
    count = limits.MOST_NODES + 1
    nodes = [node("Neg", f"v{i}", f"v{i + 1}") for i in range(count)]
    session = support.provider_session(
        support.model(nodes, {"v0": [1]}, f"v{count}"), optimize=False
    )
    assert "omep's limit" in str(session.report())
    assert session.run(None, {"v0": np.float32([2])})[0] == [2 * (-1) ** count]


def test_past_the_limit_of_nesting_a_model_stays_on_ort():
    def branch(depth):
        leaf = support.graph([node("Neg", "x", f"n{depth}")], {}, {f"n{depth}": [2]})
        inner = support.graph([branch(depth - 1)], {}, {f"y{depth - 1}": [2]}) if depth else leaf
        return node("If", "flag", f"y{depth}", then_branch=inner, else_branch=leaf)

    depth = limits.DEEPEST_NESTING + 1
    model = support.model([branch(depth)], {"x": [2], "flag": np.bool_(True)}, f"y{depth}")
    report = assert_same_whoever_runs_it(model, {"x": random(2), "flag": np.array(True)})
    assert "nests bodies" in str(report)
