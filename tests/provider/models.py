"""A small model that the embedded compiler takes whole, shared so that it is compiled once."""

import numpy as np

import omep
from tests import support
from tests.support import node, tensor

WIDTH = 48


def classifier(seed=0):
    """Looks up ``ids``, adds ``x`` and applies a dense layer."""
    nodes = [
        node("Gather", "table ids", "rows"),
        node("Add", "rows x", "sum"),
        node("MatMul", "sum w", "scores"),
        node("Softmax", "scores", "y"),
    ]
    weights = {
        "table": support.random(20, WIDTH, seed=seed),
        "w": support.random(WIDTH, 10, seed=seed),
    }
    inputs = [tensor("ids", ["n"], np.int64), tensor("x", ["m", WIDTH])]
    return support.model(nodes, inputs, {"y": [None, 10]}, weights)


def feed(rows=3, seed=0):
    return {"ids": (np.arange(rows) + seed) % 20, "x": support.random(rows, WIDTH, seed=seed)}


def expected(given, seed=0):
    return support.ort_session(classifier(seed)).run(None, given)


def check(session, rows=3, seed=0):
    """The session holds compiled code, and answers as ONNX Runtime does."""
    assert omep.report_of(session).compiled_nodes == 4
    support.assert_same_outputs(session.run(None, feed(rows)), expected(feed(rows), seed))


def save(folder, name="model.onnx"):
    (folder / name).write_bytes(classifier().SerializeToString())
    return folder / name
