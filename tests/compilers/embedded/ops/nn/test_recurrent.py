import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from tests.support import assert_matches_ort, model, node, provider_session, random, tensor

FEATURES = 5


def recurrent_layers(op_type):
    """Bare and with every input, in each direction, at sizes around a vector's."""
    gates, is_lstm = (4, True) if op_type == "LSTM" else (3, False)
    nodes, constants, states = [], {}, {}
    variants = [("forward", 3, False), ("reverse", 16, True), ("bidirectional", 37, True)]
    for i, (direction, hidden, is_full) in enumerate([*variants, ("forward", 24, True)]):
        count = 1 + (direction == "bidirectional")
        constants[f"w{i}"] = random(count, gates * hidden, FEATURES) / 2
        constants[f"r{i}"] = random(count, gates * hidden, hidden) / 4
        inputs, attributes = ["x", f"w{i}", f"r{i}"], {}
        if is_full:
            constants[f"b{i}"] = random(count, 2 * gates * hidden)
            own = [f"h{i}", f"c{i}"][: 1 + is_lstm]
            states |= dict.fromkeys(own, (count, hidden))
            inputs += [f"b{i}", "lengths", *own]
        if is_full and is_lstm:
            constants[f"p{i}"] = random(count, 3 * hidden)
            inputs.append(f"p{i}")
        if not is_lstm:
            attributes["linear_before_reset"] = i % 2
        outputs = [f"y{i}", f"last{i}", f"cell{i}"][: 2 + is_lstm]
        attributes |= {"hidden_size": hidden, "direction": direction}
        nodes.append(node(op_type, inputs, outputs, **attributes))
    inputs = [tensor("x", ["steps", "batch", FEATURES]), tensor("lengths", ["batch"], np.int32)]
    inputs += [tensor(name, [count, "batch", hidden]) for name, (count, hidden) in states.items()]

    def feed(steps, *lengths):
        given = {"x": random(steps, len(lengths), FEATURES), "lengths": np.int32(lengths)}
        for seed, (name, (count, hidden)) in enumerate(states.items()):
            given[name] = random(count, len(lengths), hidden, seed=seed)
        return given

    return model(nodes, inputs, [name for n in nodes for name in n.output], constants), feed


@pytest.mark.parametrize("op_type", ["LSTM", "GRU"])
def test_recurrent_layers_match_ort(op_type):
    layers, feed = recurrent_layers(op_type)
    feeds = [feed(1, 1), feed(6, 6, 2, 5), feed(4, 3, 0, 1, 3, 2, 2, 1, 3, 3)]
    session = assert_matches_ort(layers, feeds)
    for bad in (feed(3, 4), feed(3, -1)):
        with pytest.raises(InvalidArgument, match="length"):
            session.run(None, bad)


@pytest.mark.parametrize("op_type", ["LSTM", "GRU"])
def test_threads_take_parts_of_the_batch_through_all_steps(op_type):
    layers, feed = recurrent_layers(op_type)
    feeds = [feed(60, *(60 - 7 * row % 61 for row in range(batch))) for batch in (2, 7, 23)]
    assert_matches_ort(layers, feeds, threads=3)


def test_unusual_activations_stay_on_ort():
    constants = {"w": random(1, 12, FEATURES), "r": random(1, 12, 4)}
    gru = node("GRU", "x w r", "y", hidden_size=4, activations=["Sigmoid", "Relu"])
    report = provider_session(model([gru], {"x": [2, 1, FEATURES]}, "y", constants)).report()
    assert "activations" in report.left_on_ort[0].reason
