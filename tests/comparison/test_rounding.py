"""Each model is a stack of layers that round. Its twin is as right, but rounds a little apart."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from omep.comparison.measures import TOLERANCE, relative_error
from omep.comparison.rounding import Referee
from tests import support
from tests.support import node

WIDTH = 64
FEEDS = {"x0": support.random(48, WIDTH)}
BYTE_SCALE, ZERO = np.float32(0.04), np.uint8(128)


def dynamic(i):
    nodes = [
        node("DynamicQuantizeLinear", f"x{i}", f"q{i} s{i} z{i}"),
        node("MatMulInteger", f"q{i} w{i} z{i}", f"m{i}"),
        node("Cast", f"m{i}", f"f{i}", to=TensorProto.FLOAT),
        node("Mul", f"f{i} s{i}", f"y{i}"),
    ]
    return nodes, {f"w{i}": support.integers(np.int8, WIDTH, WIDTH, seed=i, bits=7)}


def static(i):
    nodes = [
        node("QuantizeLinear", f"x{i} s z", f"q{i}"),
        node("QLinearMatMul", f"q{i} s z w{i} ws wz s z", f"m{i}"),
        node("DequantizeLinear", f"m{i} s z", f"y{i}"),
    ]
    shared = {"s": BYTE_SCALE, "z": ZERO, "ws": np.float32(0.003), "wz": np.int8(0)}
    return nodes, shared | dynamic(i)[1]


def four_bit(i, level=4):
    sizes = {"K": WIDTH, "N": WIDTH, "bits": 4, "block_size": 32, "accuracy_level": level}
    matmul = node("MatMulNBits", f"x{i} w{i} s", f"y{i}", domain="com.microsoft", **sizes)
    weights = support.integers(np.uint8, WIDTH, 2, 16, seed=i)
    return [matmul], {f"w{i}": weights, "s": np.full(2 * WIDTH, 0.03, np.float32)}


def plain(i):
    return [node("MatMul", f"x{i} w{i}", f"y{i}")], {f"w{i}": support.random(WIDTH, WIDTH, seed=i)}


def narrowed(dtype):
    def layer(i):
        nodes = [
            node("Cast", f"x{i}", f"h{i}", to=dtype),
            node("Cast", f"h{i}", f"f{i}", to=TensorProto.FLOAT),
            node("MatMul", f"f{i} w{i}", f"y{i}"),
        ]
        return nodes, plain(i)[1]

    return layer


def stack(layer, depth, opset=18):
    nodes, constants = [], {"gain": np.ones(WIDTH, np.float32)}
    for i in range(depth):
        more, weights = layer(i)
        nodes += [*more, node("LayerNormalization", f"y{i} gain", f"x{i + 1}")]
        constants |= weights
    shape = ["n", WIDTH]
    return support.model(nodes, {"x0": shape}, {f"x{depth}": shape}, constants, opset)


def run(model, feeds=FEEDS):
    return support.ort_session(model).run(None, feeds)


def faults(y):
    dead_channel, swapped_rows = y.copy(), y.copy()
    dead_channel[:, 5] = 0
    swapped_rows[[3, 4]] = y[[4, 3]]
    return dead_channel, swapped_rows, y * np.float32(1.1), y + np.float32(0.25)


@pytest.mark.parametrize(
    ("layer", "twin", "precision"),
    [
        (dynamic, dynamic, "fp32"),
        (static, static, "fp32"),
        (four_bit, lambda i: four_bit(i, level=0), "fp32"),
        (narrowed(TensorProto.FLOAT16), plain, "fp32"),
        (narrowed(TensorProto.BFLOAT16), plain, "fp32"),
        (plain, narrowed(TensorProto.BFLOAT16), "bf16"),
    ],
    ids=["dynamic", "static", "4-bit", "float16", "bfloat16", "precision=bf16"],
)
@pytest.mark.parametrize("opset", [18, 23])
def test_other_roundings_pass_and_faults_do_not(layer, twin, precision, opset):
    expected, referee = run(stack(layer, 12)), Referee(stack(layer, 12, opset), precision)
    first, second, *_ = referee.nudged_answers(FEEDS)
    assert relative_error(first, second) > 0
    (got,) = run(stack(twin, 12), {"x0": FEEDS["x0"] + 1e-4 * support.random(48, WIDTH, seed=1)})
    assert relative_error([got], expected) > TOLERANCE / 2
    assert referee.disagreement([got], expected, FEEDS) is None
    assert all(referee.disagreement([wrong], expected, FEEDS) for wrong in faults(got))


@pytest.mark.parametrize("layer", [dynamic, static, four_bit])
def test_a_shallow_model_is_held_to_a_few_percent(layer):
    expected, referee = run(stack(layer, 1)), Referee(stack(layer, 1), "fp32")
    words = referee.disagreement([expected[0] * np.float32(1.02)], expected, FEEDS)
    assert "more than its roundings explain" in words


@pytest.mark.parametrize("layer", [plain, lambda i: four_bit(i, level=0)])
def test_a_model_that_computes_in_float32_keeps_the_strict_tolerance(layer):
    expected, referee = run(stack(layer, 12)), Referee(stack(layer, 12), "fp32")
    assert referee.disagreement([expected[0] * np.float32(1.0005)], expected, FEEDS) is None
    assert referee.disagreement([expected[0] * np.float32(1.002)], expected, FEEDS)


@pytest.mark.parametrize(("phase", "excused"), [(1e5, True), (1, False)])
def test_only_a_huge_phase_excuses_its_sine(phase, excused):
    model = support.model([node("Sin", "x", "y")], {"x": [512]}, "y")
    feeds = {"x": phase * support.random(512)}
    expected = run(model, feeds)
    got = [expected[0] + 2e-3 * support.random(512, seed=1)]
    assert (Referee(model, "fp32").disagreement(got, expected, feeds) is None) == excused


def test_a_byte_may_round_the_other_way_only_where_something_rounds():
    def agrees(operator):
        feeds = {"x": np.float32([100.49])}
        model = support.model([operator], {"x": [1]}, "y", {"one": np.float32(1)})
        return not Referee(model, "fp32").disagreement([np.uint8([101])], [np.uint8([100])], feeds)

    assert agrees(node("QuantizeLinear", "x one", "y"))
    assert not agrees(node("Cast", "x", "y", to=TensorProto.UINT8))


def test_roundings_in_a_body_count():
    body = stack(dynamic, 12).graph
    del body.input[:]
    other = helper.make_graph([node("Identity", "x0", "same")], "other", [], [])
    other.output.append(support.tensor("same", ["n", WIDTH]))
    choice = node("If", "yes", "y", then_branch=body, else_branch=other)
    model = support.model([choice], {"x0": ["n", WIDTH], "yes": np.array(True)}, "y")
    feeds = FEEDS | {"yes": np.array(True)}
    expected, got = run(model, feeds), run(model, feeds | {"x0": FEEDS["x0"] + np.float32(1e-3)})
    assert relative_error(got, expected) > TOLERANCE
    assert Referee(model, "fp32").disagreement(got, expected, feeds) is None
