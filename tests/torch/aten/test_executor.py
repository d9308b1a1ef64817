import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import omep
from omep.errors import OmepError
from omep.torch import init_aten_op_executor

TABLE = np.arange(1200, dtype=np.float32).reshape(300, 4) / 100
IDS = np.array([[3, 0, 299], [7, 7, 1]])


@pytest.fixture(autouse=True)
def executor():
    init_aten_op_executor()


def aten(operator, inputs, outputs, overload="", **attributes):
    attributes |= {"operator": operator, "overload_name": overload}
    return helper.make_node("ATen", inputs, outputs, domain="org.pytorch.aten", **attributes)


def constant(name, value):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(value)))


def floats(name, shape=None):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def model_of(nodes, inputs, outputs, weights=()):
    graph = helper.make_graph(nodes, "test", inputs, outputs, weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


def embedding_model():
    """The lookup's result has no declared type, and its scalars come after it."""
    nodes = [
        aten("embedding", ["table", "ids", "padding", "scale", "sparse"], ["rows"]),
        helper.make_node("Tanh", ["rows"], ["y"]),
        constant("sparse", False),
        constant("padding", -1),
        constant("scale", False),
    ]
    ids = helper.make_tensor_value_info("ids", TensorProto.INT64, ["batch", "length"])
    table = numpy_helper.from_array(TABLE, "table")
    return model_of(nodes, [ids], [floats("y", ["batch", "length", 4])], [table])


def stock(model):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])


def facade(model):
    options = {"placement": "all", "on_error": "raise"}
    session = omep.InferenceSession(
        model.SerializeToString(), providers=[("OnnxMlirProvider", options)]
    )
    assert {region.compiler for region in session.report().regions} == {"torch", "embedded"}
    return session


@pytest.mark.parametrize("make", [stock, facade])
def test_embedding_with_dynamic_axes_and_io_binding(make):
    session = make(embedding_model())
    for ids in (IDS, IDS[:1, :2], IDS[:0]):
        np.testing.assert_allclose(session.run([], {"ids": ids})[0], np.tanh(TABLE[ids]), atol=1e-6)
    with pytest.raises(InvalidArgument, match="out of range"):
        session.run([], {"ids": IDS + 1})
    buffer = np.zeros((2, 3, 4), np.float32)
    binding = session.io_binding()
    binding.bind_cpu_input("ids", IDS)
    binding.bind_output("y", "cpu", 0, np.float32, buffer.shape, buffer.ctypes.data)
    session.run_with_iobinding(binding)
    np.testing.assert_allclose(buffer, np.tanh(TABLE[IDS]), atol=1e-6)


def test_a_file_with_external_data_loads_quietly_and_is_left_alone(tmp_path, capfd):
    path = tmp_path / "model.onnx"
    onnx.save(embedding_model(), path, save_as_external_data=True, location="weights")
    before = path.read_bytes()
    session = stock(path)
    session.set_providers(["CPUExecutionProvider"])
    np.testing.assert_allclose(session.run([], {"ids": IDS})[0], np.tanh(TABLE[IDS]), atol=1e-6)
    assert path.read_bytes() == before
    assert capfd.readouterr().err == ""


def test_other_models_are_not_given_the_provider():
    model = model_of([helper.make_node("Tanh", ["x"], ["y"])], [floats("x")], [floats("y")])
    assert stock(model).get_providers() == ["CPUExecutionProvider"]


def test_overloads_lists_attributes_and_results_of_other_types():
    nodes = [
        constant("axis", 1),
        constant("axes", [0]),
        aten("max", ["x", "axis"], ["largest", "where"], "dim"),
        helper.make_node("Cast", ["where"], ["place"], to=TensorProto.FLOAT),
        aten("aten::div", ["largest", "largest"], ["one"], "Tensor_mode", rounding_mode="floor"),
        aten("flip", ["place", "axes"], ["flipped"]),
    ]
    session = stock(model_of(nodes, [floats("x", ["n", 3])], [floats("one"), floats("flipped")]))
    one, flipped = session.run(None, {"x": np.float32([[1, 5, 2], [7, 0, 1]])})
    assert (one.tolist(), flipped.tolist()) == ([1, 1], [0, 1])


def test_a_node_in_the_body_of_an_if():
    branches = {
        f"{side}_branch": helper.make_graph([aten(name, ["x"], [side])], side, [], [floats(side)])
        for side, name in (("then", "lgamma"), ("else", "neg"))
    }
    flag = helper.make_tensor_value_info("flag", TensorProto.BOOL, [])
    choice = helper.make_node("If", ["flag"], ["y"], **branches)
    session = stock(model_of([choice], [flag, floats("x", [2])], [floats("y")]))
    x = np.float32([3, 5])
    for value, want in ((True, torch.tensor(x).lgamma()), (False, -x)):
        np.testing.assert_allclose(session.run(None, {"flag": np.array(value), "x": x})[0], want)


@pytest.mark.parametrize(
    ("operator", "overload", "words"),
    [
        ("from_file", "", "no operator on tensors"),
        ("save", "", "may not call"),
        ("_print", "", "may not call"),
        ("manual_seed", "", "may not call"),
        ("add_", "Tensor", "writes to its arguments"),
        ("add", "out", "writes to its arguments"),
        ("empty_like", "", "does not check"),
        ("_reshape_alias", "", "does not check"),
        ("max_pool2d_with_indices_backward", "", "does not check"),
        ("__class__", "", "no operator"),
        ("add", "__call__", "no operator"),
        ("add", "Tensor", "lacks an input for 'other'"),
    ],
)
def test_only_tensor_operators_may_be_called(operator, overload, words):
    model = model_of([aten(operator, ["x"], ["y"], overload)], [floats("x")], [floats("y")])
    with pytest.raises(OmepError, match=words):
        stock(model)


def test_a_node_that_arrives_already_rewritten_is_checked_too(tmp_path):
    notes = json.dumps(["from_file", "", {"filename": str(tmp_path / "made"), "shared": True}])
    node = helper.make_node(
        "EPContext", ["x"], ["y"], domain="com.microsoft", source="omep.aten", notes=notes
    )
    model = model_of([node], [floats("x")], [floats("y")])
    model.opset_import.add(domain="com.microsoft", version=1)
    with pytest.raises(OmepError, match="may not call"):
        omep.InferenceSession(model.SerializeToString())
    assert not list(tmp_path.iterdir())


def test_attention_rejects_shapes_that_disagree():
    node = aten("_scaled_dot_product_flash_attention_for_cpu", ["q", "k", "k"], ["y"])
    session = stock(model_of([node], [floats("q"), floats("k")], [floats("y")]))
    feeds = {"q": np.ones((4, 2, 3, 8), np.float32), "k": np.ones((1, 2, 3, 8), np.float32)}
    with pytest.raises(Fail, match="attention cannot take"):
        session.run(None, feeds)
