import numpy as np
import pytest

from omep.graph.fingerprint import fingerprint
from omep.graph.onnx_io import from_model
from tests import support


def key(x="x", size="n", width=16, alpha=0.5, scale=2.0, seed=0, order="a s", opset=18, **kw):
    nodes = [
        support.node("MatMul", [x, "w"], "m"),
        support.node("LeakyRelu", "m", "a", alpha=alpha),
        support.node("Sub", order, "y"),
    ]
    constants = {"w": support.random(4, width, seed=seed), "s": np.float32(scale)}
    model = support.model(nodes, {x: [size, 4]}, ["y"], constants, opset)
    return fingerprint(from_model(model), **kw).key


@pytest.mark.parametrize("change", [{"x": "other"}, {"size": "batch"}, {"seed": 1}])
def test_names_and_weights_do_not_count(change):
    assert key(**change) == key()


@pytest.mark.parametrize(
    "change",
    [{"size": 3}, {"width": 8}, {"alpha": 0.25}, {"scale": 3.0}, {"order": "s a"}, {"opset": 17}],
)
def test_whatever_shapes_code_counts(change):
    assert key(**change) != key()


def test_the_sign_of_zero_counts():
    assert key(scale=0.0) != key(scale=-0.0)


def test_weights_count_when_asked():
    assert key(seed=1, with_weights=True) != key(with_weights=True)


def with_list(value):
    inputs, constants = [support.tensor("x", [100], np.int8)], {"w": np.full(100, value, np.int8)}
    nodes = [support.node("Add", "x w", "y")]
    return fingerprint(from_model(support.model(nodes, inputs, "y", constants)))


def test_a_long_list_of_integers_counts_only_if_it_is_all_zeros():
    assert with_list(0).key != with_list(1).key == with_list(2).key


def test_tuning_results_of_format_1_are_still_found():
    assert with_list(0).tuning_key == "bbafa9a755ab995ba4fd9a069705b14816cf127f"
