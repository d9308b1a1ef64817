"""Normalizations of inputs whose mean is far larger than their spread."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from omep.compilers.onnx_mlir.lowering import lower
from omep.graph.onnx_io import from_model, to_model
from tests.support import assert_matches_ort, assert_same_outputs, int64, model, node, random

X = random(2, 4, 3, 32)
CONSTANTS = {"row": random(32), "channel": random(4), "last": int64(3), "tiny": np.float32(1e-5)}
SPELLED_OUT = [
    node("ReduceMean", "x last", "mean"),
    node("Sub", "x mean", "centred"),
    node("Mul", "centred centred", "square"),
    node("ReduceMean", "square last", "variance"),
    node("Add", "variance tiny", "padded"),
    node("Sqrt", "padded", "deviation"),
    node("Div", "centred deviation", "unit"),
    node("Mul", "unit row", "spelled"),
]
OPERATORS = [
    node("LayerNormalization", "x row", "layer layer_mean"),
    node("InstanceNormalization", "x channel channel", "instance"),
    node("GroupNormalization", "x channel channel", "group", num_groups=2),
    node("MeanVarianceNormalization", "x", "moments"),
]


def model_of(nodes, outputs):
    return model(nodes, {"x": ["n", 4, 3, 32]}, outputs, CONSTANTS, opset=21)


def handed_over(source):
    (stage,) = lower(from_model(source)).stages
    return to_model(stage.graph)


def one_pass(x, axes):
    mean = x.mean(axes, keepdims=True)
    return (x - mean) / np.sqrt((x * x).mean(axes, keepdims=True) - mean * mean + 1e-5), mean


# Doubles of onnx-mlir's arithmetic, for ONNX's reference evaluator, which goes by these names.
class LayerNormalization(OpRun):
    def _run(self, x, scale, axis=-1, **_):
        unit, mean = one_pass(x, axis)
        return unit * scale, mean


class InstanceNormalization(OpRun):
    def _run(self, x, scale, bias, **_):
        column = (-1, *[1] * (x.ndim - 2))
        unit, _ = one_pass(x, tuple(range(2, x.ndim)))
        return (unit * scale.reshape(column) + bias.reshape(column),)


class MeanVarianceNormalization(OpRun):
    def _run(self, x, axes, **_):
        return one_pass(x, tuple(axes))[:1]


@pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.op_type)
def test_a_variance_in_one_pass_is_enough_for_what_onnx_mlir_is_given(operator):
    given = handed_over(model_of([operator], operator.output[:1]))
    doubles = [LayerNormalization, InstanceNormalization, MeanVarianceNormalization]
    evaluator, name = ReferenceEvaluator(given, new_ops=doubles), given.graph.input[0].name
    shifted = X + np.float32(10_000)
    far, near = (evaluator.run(None, {name: x})[0] for x in (shifted, shifted - 10_000))
    np.testing.assert_allclose(far, near, atol=1e-3, equal_nan=False)


def test_a_spelled_out_normalization_loses_the_shape_that_onnx_mlir_looks_for():
    op_types = [one.op_type for one in handed_over(model_of(SPELLED_OUT, "spelled")).graph.node]
    assert op_types[:4] == ["ReduceMean", "Neg", "Add", "Mul"]


def test_the_answers_are_orts(route):
    source = model_of(SPELLED_OUT + OPERATORS, "spelled layer layer_mean instance group moments")
    session = assert_matches_ort(source, {"x": X}, optimize=False, **route)
    # ORT's own GroupNormalization is wrong at a mean of 1,000, where float32 is good to 1e-4.
    near, far = (session.run(None, {"x": X + shift}) for shift in (0, 1000))
    near[2] += 1000
    assert_same_outputs(far, near, rtol=0, atol=5e-3)
