import numpy as np
import onnx

from omep.graph.model import DType, TensorType
from omep.graph.onnx_io import from_model, to_model
from tests import support
from tests.support import node, tensor


def test_a_model_with_bodies_comes_back_with_the_same_answers():
    def branch(op_type):
        return support.graph([node(op_type, "a w", "out")], [], {"out": ["n", 3]})

    nodes = [
        node("Constant", [], "k", value_floats=[1.0, 2.0, 3.0]),
        node("Mul", "x k", "a"),
        node("If", "c", "b", then_branch=branch("Add"), else_branch=branch("Sub")),
        node("Pad", "b pads", "y", mode="edge"),
    ]
    constants = {"w": support.random(3), "pads": support.int64(0, 1, 0, 0)}
    inputs = [tensor("x", ["n", 3]), tensor("c", [], bool)]
    model = support.model(nodes, inputs, {"y": ["n", 4]}, constants)
    graph = from_model(model)
    assert [n.op_type for n in graph.nodes] == ["Mul", "If", "Pad"]
    assert graph.nodes[1].implicit_inputs == ("a", "w")
    assert graph.types["a"] == TensorType(DType.FLOAT32, ("n", 3))
    rebuilt = to_model(graph)
    onnx.checker.check_model(rebuilt, full_check=True)
    for condition in (True, False):
        feeds = {"x": support.random(2, 3), "c": np.array(condition)}
        answers = (support.ort_session(one).run(None, feeds) for one in (rebuilt, model))
        support.assert_same_outputs(*answers, rtol=0, atol=0)


def test_an_initializer_that_a_feed_may_replace_is_an_input():
    inputs, constants = {"x": [3], "w": [3]}, {"w": support.random(3)}
    graph = from_model(support.model([node("Add", "x w", "y")], inputs, ["y"], constants))
    assert (graph.inputs, dict(graph.constants)) == (("x", "w"), {})
