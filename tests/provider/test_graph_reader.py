"""The graph that the planner gets is the one that ONNX Runtime holds."""

from dataclasses import replace

import numpy as np
import pytest

from omep.graph.model import DType, TensorType
from omep.planning import planner
from tests import support
from tests.support import node, tensor


@pytest.fixture
def offered(monkeypatch):
    """Opens a model, and returns the graphs on offer, the model's own last."""

    def offer(model):
        graphs = []

        def spy(graph, options, depth, defer):
            constants = {name: array.copy() for name, array in graph.constants.items()}
            graphs.append(replace(graph, constants=constants))
            return planner.Plan(graph, refusals=dict.fromkeys(range(len(graph.nodes)), "spy"))

        monkeypatch.setattr(planner, "plan_graph", spy)
        support.provider_session(model, optimize=False)
        return graphs

    return offer


def test_types_constants_and_omitted_inputs(offered):
    weight = support.random(3, 40)
    nodes = [
        node("Clip", ["x", "", "top"], ["名 \n"], name="clip"),
        node("MatMul", ["名 \n", "w"], "y"),
        node("Add", "unranked default", "z"),
        node("Identity", "words", "same"),
    ]
    inputs = [tensor("x", ["n", None, 3]), tensor("unranked", None), tensor("default", [])]
    constants = {"w": weight, "top": np.float32(6), "default": np.float32(1)}
    model = support.model(nodes, [*inputs, tensor("words", [2], object)], "y z same", constants, 13)
    (graph,) = offered(model)
    assert graph.inputs == ("x", "unranked", "default", "words")
    assert graph.outputs == ("y", "z", "same")
    assert graph.opsets == {"": 13}
    assert graph.constants.keys() == {"w", "top"}
    np.testing.assert_array_equal(graph.constants["w"], weight, strict=True)
    assert graph.types["x"] == TensorType(DType.FLOAT32, ("n", None, 3))
    assert graph.types["unranked"].shape is None
    assert graph.types["default"].shape == ()
    assert graph.types["words"] == TensorType(DType.STRING, (2,))
    clip = next(n for n in graph.nodes if n.name == "clip")
    assert (clip.inputs, clip.outputs) == (("x", "", "top"), ("名 \n",))


def test_attributes_of_every_kind(offered):
    rank = 12
    activations = ["Tanh", "Relu"]
    nodes = [
        node("LeakyRelu", "x", "a", alpha=0.25),
        node("Transpose", "deep", "b", perm=list(range(rank))[::-1]),
        node("ConstantOfShape", "shape", "c", value=np.int32([7])),
        node(
            "RNN", "x w r", "d", hidden_size=1, direction="bidirectional", activations=activations
        ),
        node("Scaler", "x", "e", domain="ai.onnx.ml", scale=[0.5], offset=[2.0]),
    ]
    inputs = {"x": [1, 1, 1], "deep": [1] * rank, "shape": support.int64(1)}
    constants = {"w": support.random(2, 1, 1), "r": support.random(2, 1, 1)}
    (graph,) = offered(support.model(nodes, inputs, "a b c d e", constants))
    found = {n.op_type: n.attributes for n in graph.nodes}
    assert found["LeakyRelu"] == {"alpha": 0.25}
    assert found["Transpose"] == {"perm": tuple(range(rank))[::-1]}
    np.testing.assert_array_equal(found["ConstantOfShape"]["value"], np.int32([7]), strict=True)
    assert found["RNN"]["activations"] == tuple(activations)
    assert (found["RNN"]["direction"], found["RNN"]["hidden_size"]) == ("bidirectional", 1)
    assert found["Scaler"] == {"offset": (2.0,), "scale": (0.5,)}
    assert graph.opsets.keys() == {"", "ai.onnx.ml"}


@pytest.mark.parametrize("dtype", [DType.BFLOAT16, DType.FLOAT8_E4M3FN, DType.INT4, DType.UINT4])
def test_constants_of_types_that_numpy_lacks_arrive_as_onnx_stores_them(offered, dtype):
    data = bytes(range(-(-15 * dtype.bits // 8)))
    model = support.model([node("Cast", "w", "y", to=1)], {}, {"y": [3, 5]}, opset=21)
    model.graph.initializer.add(name="w", data_type=dtype, dims=[3, 5], raw_data=data)
    (graph,) = offered(model)
    assert (graph.inputs, graph.types["w"]) == ((), TensorType(dtype, (3, 5)))
    assert (DType.of(graph.constants["w"]), graph.constants["w"].tobytes()) == (dtype, data)


def test_a_body_sees_outer_values_as_inputs_and_outer_weights_as_constants(offered):
    def branch(op_type):
        return support.graph([node(op_type, "outer w", op_type)], {}, {op_type: [200]})

    weight = support.random(200)
    nodes = [
        node("Relu", "x", "outer"),
        node("If", "flag", "y", then_branch=branch("Add"), else_branch=branch("Mul")),
    ]
    model = support.model(nodes, {"x": [200], "flag": np.bool_(True)}, "y", {"w": weight})
    *bodies, main = offered(model)
    assert len(bodies) == 2
    for body in bodies:
        assert body.inputs == ("outer",)
        assert body.types["outer"].shape == (200,)
        np.testing.assert_array_equal(body.constants["w"], weight)
    choice = main.nodes[-1]
    assert set(choice.implicit_inputs) == {"outer", "w"}
    assert choice.attributes["else_branch"].nodes[0].op_type == "Mul"
