"""Kinds of model on which execution providers are known to go wrong. Placement is asserted."""

import itertools

import numpy as np
import pytest

from tests import support
from tests.support import assert_matches_ort, int64, node, random, tensor


def assert_all_match_together(models, feed):
    """All the sessions are alive, and all have run, before any answer is looked at."""
    sessions = [support.compiled_session(model) for model in models]
    answers = [session.run(None, feed) for session in sessions]
    for model, answer in zip(models, answers, strict=True):
        support.assert_same_outputs(answer, support.ort_session(model).run(None, feed))
    return sessions


def test_a_weight_a_scalar_or_an_attribute_alone_tells_models_apart():
    def model(weight, shift=1.0, alpha=0.5):
        nodes = [
            node("MatMul", "x w", "a"),
            node("Sub", "a shift", "b"),
            node("LeakyRelu", "b", "y", alpha=alpha),
        ]
        return support.model(nodes, {"x": [2, 33]}, "y", {"w": weight, "shift": np.float32(shift)})

    weight = random(33, 21)
    nudged = weight.copy()
    nudged[-1, -1] += 1
    models = [model(weight), model(nudged), model(weight, shift=2), model(weight, alpha=0.1)]
    sessions = assert_all_match_together(models, {"x": random(2, 33)})
    assert sessions[1].report().regions[0].cache_hit, "other weights share the library"


def test_models_with_the_same_names_each_run_their_own_code():
    models = [
        support.model([node(op, "x w", "y", name="n")], {"x": [9, 9]}, "y", {"w": random(9, 9)})
        for op in ("Mul", "MatMul")
    ]
    assert_all_match_together(models, {"x": random(9, 9)})


def test_nested_bodies_read_values_and_weights_from_every_scope():
    def body(*nodes):
        return support.graph(nodes, {}, {nodes[-1].output[0]: [None, 20]})

    inner = node(
        "If",
        "second",
        "deep",
        then_branch=body(node("Sum", "near hidden w", "a")),
        else_branch=body(node("Mul", "near x", "b")),
    )
    nodes = [
        node("Sigmoid", "x", "hidden"),  # which only the bodies read
        node("Neg", "hidden", "other"),
        node(
            "If",
            "first",
            "chosen",
            then_branch=body(node("Sub", "w hidden", "near"), inner),
            else_branch=body(node("Mul", "hidden w", "c")),
        ),
        node("Add", "chosen other", "y"),
    ]
    flag = np.bool_(True)
    model = support.model(
        nodes, {"x": ["n", 20], "first": flag, "second": flag}, "y", {"w": random(20)}
    )
    feeds = [
        {"x": random(rows, 20), "first": np.array(first), "second": np.array(second)}
        for rows, (first, second) in enumerate(itertools.product([True, False], repeat=2), 1)
    ]
    assert assert_matches_ort(model, feeds, left="If").report().compiled_nodes == 7


def test_a_loop_carries_state_through_a_compiled_body():
    flag = np.bool_(True)
    body = support.graph(
        [node("MatMul", "state w", "mixed"), node("Tanh", "mixed", "next")],
        {"step": np.int64(0), "going": flag, "state": [2, 12]},
        {"going": flag, "next": [2, 12], "mixed": [2, 12]},
    )
    loop = node("Loop", ["steps", "", "x"], "y history", body=body)
    model = support.model(
        [loop], {"steps": np.int64(0), "x": [2, 12]}, "y history", {"w": random(12, 12) / 3}
    )
    assert_matches_ort(
        model, [{"steps": np.array(n), "x": random(2, 12)} for n in (1, 5)], left="Loop"
    )


@pytest.mark.parametrize("detour", ["Unique", "Floor"])
def test_a_path_through_a_node_on_ort_makes_no_cycle(detour):
    nodes = [
        node("Abs", "x", "fork"),
        node(detour, "fork", "aside"),
        node("ReduceMax", "aside", "peak"),
        node("Exp", "fork", "ahead"),
        node("Sub", "ahead peak", "y"),
    ]
    model = support.model(nodes, {"x": [10]}, "y")
    session = assert_matches_ort(model, {"x": random(10)}, left=detour, exclude_ops=detour)
    assert len(session.report().regions) == 2


@pytest.mark.parametrize(
    "outputs", ["y", "inner y alias input_alias weight_alias", "w x y", "y inner y"]
)
def test_outputs_outlive_later_runs_whatever_they_alias(outputs):
    nodes = [node("Mul", "x w", "inner"), node("Abs", "inner", "y")]
    aliases = {"alias": "y", "input_alias": "x", "weight_alias": "w"}
    nodes += [node("Identity", aliases[name], name) for name in aliases if name in outputs.split()]
    declared = [tensor(name, [3, 11]) for name in outputs.split()]
    model = support.model(nodes, {"x": [3, 11]}, declared, {"w": random(3, 11)})
    session = support.compiled_session(model)
    feeds = [{"x": random(3, 11, seed=seed)} for seed in (1, 2, 3)]
    answers = [session.run(None, feed) for feed in feeds]
    del session
    for feed, answer in zip(feeds, answers, strict=True):
        support.assert_same_outputs(answer, support.ort_session(model).run(None, feed))


def test_sizes_shrink_to_one_and_to_nothing_and_grow_again():
    nodes = [
        node("MatMul", "x w", "dense"),
        node("ReduceSum", "dense time", "pooled", keepdims=0),
        node("Concat", "pooled extra", "joined", axis=0),
        node("ReduceMax", "joined time", "best"),
    ]
    inputs = {"x": ["batch", "length", 7], "extra": ["more", 19]}
    model = support.model(
        nodes, inputs, "dense joined best", {"w": random(7, 19), "time": int64(1)}
    )
    sizes = [(6, 9, 2), (2, 9, 2), (1, 1, 1), (0, 4, 3), (3, 0, 0), (0, 0, 0), (7, 23, 1)]
    feeds = [{"x": random(b, t, 7), "extra": random(more, 19)} for b, t, more in sizes]
    assert_matches_ort(model, feeds, atol=1e-4)


def test_a_product_over_an_empty_axis_is_zero():
    model = support.model([node("MatMul", "a b", "y")], {"a": ["m", "k"], "b": ["k", "n"]}, "y")
    sizes = itertools.product([5, 0], repeat=3)
    assert_matches_ort(model, [{"a": random(m, k), "b": random(k, n, seed=1)} for m, k, n in sizes])


def test_inputs_of_any_strides_and_alignment_are_read_and_left_unchanged():
    nodes = [node("MatMul", "x w", "dense"), node("Sub", "dense x", "y")]
    model = support.model(nodes, {"x": [4, 32]}, "y", {"w": random(32, 32)})
    data = random(4, 32)
    shifted = [np.frombuffer(bytes(n) + data.tobytes(), np.float32, offset=n) for n in (1, 2, 4)]
    arrays = [
        random(32, 4).T,
        data[::-1],
        random(8, 96)[1::2, ::3],
        np.broadcast_to(random(4, 1), (4, 32)),
        *(array.reshape(4, 32) for array in shifted),
        data,
    ]
    copies = [array.copy() for array in arrays]
    assert_matches_ort(model, [{"x": array} for array in arrays])
    np.testing.assert_array_equal(arrays, copies)


@pytest.mark.parametrize("opset", [11, 13])
def test_the_axis_of_softmax_means_what_its_opset_says(opset):
    nodes = [
        node("Softmax", "x", "a"),
        node("Softmax", "x", "b", axis=2),
        node("LogSoftmax", "x", "c", axis=1),
    ]
    model = support.model(nodes, {"x": [2, 4, 3, 6]}, "a b c", opset=opset)
    assert_matches_ort(model, {"x": random(2, 4, 3, 6)})


def test_nan_and_infinity_pass_through_extremes_in_vector_bodies_and_tails():
    nodes = [
        node("Max", "a b", "most"),
        node("Min", "a b", "least"),
        node("Max", "floor a", "raised"),
        node("Min", "b ceiling", "lowered"),
        node("Clip", "a floor ceiling", "clipped"),
        node("Relu", "b", "rectified"),
    ]
    constants = {"floor": np.float32(-2), "ceiling": np.float32(2)}
    model = support.model(nodes, {"a": ["n"], "b": ["n"]}, [n.output[0] for n in nodes], constants)
    a, b = np.float32(list(itertools.product([np.nan, -np.inf, np.inf, 3, -1], repeat=2))).T
    assert_matches_ort(model, [{"a": np.resize(a, n), "b": np.resize(b, n)} for n in (2, 25, 131)])


def test_a_feed_replaces_an_initializer_for_one_run_only():
    nodes = [node("Abs", "w", "positive"), node("MatMul", "x positive", "y")]
    model = support.model(nodes, {"x": [3, 16], "w": [16, 8]}, "y", {"w": random(16, 8)})
    plain = {"x": random(3, 16)}
    assert_matches_ort(model, [plain, {**plain, "w": random(16, 8, seed=1)}, plain])


@pytest.mark.parametrize("names", [[None] * 4, list("abcd"), list("abab")])
def test_any_dynamic_size_may_be_one_and_broadcast(names):
    nodes = [node("Mul", "p q", "product"), node("Sub", "product p", "y")]
    model = support.model(nodes, {"p": names[:2], "q": names[2:]}, {"y": [None, None]})
    sizes = itertools.product([3, 1], [17, 1], repeat=2)
    assert_matches_ort(
        model, [{"p": random(a, b), "q": random(c, d, seed=1)} for a, b, c, d in sizes]
    )
