"""Pools against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from tests.compilers.embedded.expressions import follows_recent_ort
from tests.compilers.embedded.image_cases import GEOMETRIES, Cases, floats
from tests.support import random


@pytest.mark.parametrize(("geometry", "opset"), list(zip(GEOMETRIES, (19, 11) * 2, strict=True)))
@follows_recent_ort
def test_pools_with_random_attributes(geometry, opset):
    cases, rng = Cases(opset), np.random.default_rng(GEOMETRIES.index(geometry))
    for op, channels, rank in itertools.product(("MaxPool", "AveragePool"), (3, 16, 21), (1, 2, 2)):
        kernel = rng.integers(1, 5, rank)
        attributes = {
            "kernel_shape": kernel.tolist(),
            "strides": rng.integers(1, 4, rank).tolist(),
            "pads": rng.integers(0, np.tile(kernel, 2)).tolist(),
            "ceil_mode": int(rng.integers(2)),
        }
        if op == "AveragePool":
            attributes["count_include_pad"] = int(rng.integers(2))
        else:
            attributes["dilations"] = rng.integers(1, 3, rank).tolist()
        x = cases.input(2, channels, *rng.integers(7, 30, rank).tolist(), dynamic=True)
        cases.add(op, x, **attributes)
    for op, mode in itertools.product(("MaxPool", "AveragePool"), ("SAME_UPPER", "SAME_LOWER")):
        cases.add(op, x, kernel_shape=[2, 3], strides=[1, 2], auto_pad=mode)
    cases.check(geometry=geometry)


@follows_recent_ort
def test_pools_of_small_empty_and_large_images():
    cases = Cases()
    x = cases.channels_last(1, 20, 1, 1, dynamic=True)
    cases.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    cases.add("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    cases.add("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4)
    cases.add("GlobalAveragePool", x)
    cases.add("GlobalMaxPool", x)
    sessions, name = cases.sessions(), cases.inputs[0].name
    for shape in [(1, 1, 1), (0, 4, 4), (2, 2, 3), (1, 8, 4), (2, 37, 41)]:
        cases.compare(sessions, {name: random(*shape, 20)})
    for session in sessions:
        with pytest.raises(Fail):
            session.run(None, {name: random(1, 0, 3, 20)})


def test_max_pools_pass_over_nan():
    """ORT's kernels disagree with each other here; this is what its 1-D one does."""
    cases = Cases()
    for channels in (1, 20):
        x = cases.input(1, channels, 7)
        cases.examples[x][:] = np.nan, 1, 2, np.nan, np.nan, -np.inf, -np.inf
        cases.add("MaxPool", x, kernel_shape=[2])
        cases.add("GlobalMaxPool", x)
    lowest = np.finfo(np.float32).min
    outputs = cases.sessions()[0].run(None, cases.examples)
    for pooled, whole in (outputs[:2], outputs[2:]):
        assert (pooled == floats(1, 2, 2, lowest, lowest, lowest)).all()
        assert (whole == 2).all()
