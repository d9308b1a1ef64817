"""Input that would send onnx-mlir's code out of bounds fails one run, as it does on ORT."""

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from tests.support import assert_matches_ort, int64, model, node, ort_session, random, tensor


def assert_guarded(nodes, good, bad, route, constants=None):
    """``bad`` lists the words of an error, and the inputs that cause it."""
    inputs = [
        tensor(name, x.shape if name.startswith("fixed") else [None] * x.ndim, x.dtype)
        for name, x in good.items()
    ]
    source = model(nodes, inputs, [n.output[0] for n in nodes], constants)
    session = assert_matches_ort(source, good, **route)
    expected = session.run(None, good)
    for words, change in bad:
        with pytest.raises((Fail, InvalidArgument, RuntimeException)) as on_ort:
            ort_session(source).run(None, good | change)
        kind = InvalidArgument if "Gather: an index" in words else (Fail, InvalidArgument)
        assert kind is not InvalidArgument or on_ort.type is kind
        with pytest.raises(kind, match=words):
            session.run(None, good | change)
    for before, after in zip(expected, session.run(None, good), strict=True):
        np.testing.assert_array_equal(before, after)


def test_indices(route):
    nodes = [
        node("Gather", "table ids", "rows"),
        node("CumSum", "steps zero", "positions"),
        node("Gather", "x positions", "picked"),
        node("GatherElements", "x each", "elements", axis=1),
        node("GatherND", "x fixed_pairs", "points"),
        node("ScatterND", "x fixed_place fixed_update", "scattered"),
        node("Div", "ids divisor", "ratio"),
    ]
    good = {
        "x": random(4, 3),
        "ids": int64(-5, 4),
        "steps": int64(1, 1, 1),
        "each": int64(-3, 2).reshape(2, 1),
        "fixed_pairs": int64(3, -3).reshape(1, 2),
        "fixed_place": int64(-4, 2).reshape(1, 2),
        "fixed_update": random(1),
        "divisor": int64(2),
    }
    bad = [
        ("Gather: an index", {"ids": int64(0, 5)}),
        ("Gather: an index", {"ids": int64(-6)}),
        ("Gather: an index", {"ids": int64(2**62)}),
        ("Gather: an index", {"steps": int64(1, 1, 1, 1)}),
        ("GatherElements: an index", {"each": int64(3).reshape(1, 1)}),
        ("GatherElements: the indices outgrow", {"each": np.zeros((5, 1), np.int64)}),
        ("GatherND: an index", {"fixed_pairs": int64(3, 3).reshape(1, 2)}),
        ("ScatterND: an index", {"fixed_place": int64(-5, 0).reshape(1, 2)}),
        ("division by zero", {"divisor": int64(1, 0)}),
    ]
    assert_guarded(nodes, good, bad, route, {"table": random(5, 2), "zero": np.int64(0)})


def test_shapes(route):
    nodes = [
        node("MatMul", "a b", "product"),
        node("Add", "product bias", "sum"),
        node("Concat", "sum tail", "joined", axis=0),
        node("Reshape", "joined fixed_shape", "folded"),
        node("Expand", "bias fixed_size", "grown"),
        node("Conv", "signal kernel", "filtered"),
        node("TopK", "a fixed_k", "top where"),
    ]
    good = {
        "a": random(2, 3),
        "b": random(3, 4),
        "bias": random(4),
        "tail": random(1, 4),
        "fixed_shape": int64(-1, 6),
        "fixed_size": int64(3, 1),
        "signal": random(1, 2, 5),
        "fixed_k": int64(2),
    }
    bad = [
        ("MatMul: dimension mismatch", {"b": random(2, 4)}),
        ("Add: the shapes cannot be broadcast", {"bias": random(3)}),
        ("Concat: the inputs differ", {"tail": random(1, 5)}),
        ("Reshape", {"fixed_shape": int64(-1, 5)}),
        ("Reshape", {"fixed_shape": int64(-1, -1)}),
        ("Reshape", {"fixed_shape": int64(2**62 + 3, 4)}),
        ("Expand: a size is negative", {"fixed_size": int64(-2, 1)}),
        ("Expand: its result is larger", {"fixed_size": int64(2**60, 1)}),
        ("Conv: the channels differ", {"signal": random(1, 1, 5)}),
        ("Conv: the input is smaller", {"signal": random(1, 2, 2)}),
        ("TopK: k does not fit", {"fixed_k": int64(4)}),
    ]
    assert_guarded(nodes, good, bad, route, {"kernel": random(3, 2, 3)})


def test_a_stage_does_not_rely_on_a_later_stages_checks(route):
    nodes = [
        node("Add", "a b", "sum"),
        node("ArgMax", "sum", "best"),
        node("Gather", "a best", "y"),
        node("Concat", "a b", "z", axis=1),
    ]
    good = {"a": random(4, 2), "b": random(4, 2, seed=1)}
    assert_guarded(nodes, good, [("Concat: the inputs differ", {"b": random(1, 2)})], route)


def test_what_onnx_mlir_cannot_compute_is_an_error_not_a_wrong_answer(route):
    nodes = [node("Add", "a b", "sum"), node("ReduceSum", "sum", "y")]
    source = model(nodes, {"a": [None], "b": [None]}, "y")
    session = assert_matches_ort(source, {"a": random(0), "b": random(0)}, **route)
    with pytest.raises(Fail, match="onnx-mlir cannot broadcast a dynamic size of 1 to 0"):
        session.run(None, {"a": random(0), "b": random(1)})


def test_indices_are_checked_against_a_size_from_an_earlier_stage(route):

    nodes = [
        node("Slice", "x one end zero two", "odd"),
        node("ArgMax", "x", "best"),
        node("Gather", "odd best", "y"),
    ]
    constants = {"zero": int64(0), "one": int64(1), "two": int64(2), "end": int64(2**63 - 1)}
    good = {"x": np.float32([1, 9, 2, 3, 4])}
    bad = [("Gather: an index", {"x": np.float32([1, 2, 9, 3, 4])})]
    assert_guarded(nodes, good, bad, route, constants)
