"""Pools, Pad, Resize and norms over channels, against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from tests.compilers.embedded.expressions import follows_recent_ort
from tests.compilers.embedded.image_cases import GEOMETRIES, Cases
from tests.support import int64, random, tensor


def floats(*values):
    return np.array(values, np.float32)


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


def test_pad_in_each_mode():
    cases = Cases()
    sources = cases.input(2, 5, 6, 19, dynamic=True), cases.channels_last(2, 9, 6, 7)
    widths = [(0, 0, 1, 2, 0, 0, 3, 0), (0, 1, 0, -2, 0, 0, -1, 3), (0, 0, -1, 0, 0, 0, 0, -2)]
    for x, pads, mode in itertools.product(sources, widths, ("constant", "edge", "reflect")):
        cases.add("Pad", x, cases.constant(int64(*pads)), mode=mode)
    cases.add("Pad", sources[1], cases.constant(int64(*widths[0])), mode="wrap")
    value, axes = cases.constant(np.float32(2.5)), cases.constant(int64(-1, 0))
    cases.add("Pad", sources[0], cases.constant(int64(1, 2, 3, 0)), value, axes)
    cases.check(tolerance=0)


def test_pads_that_arrive_at_run_time():
    cases = Cases()
    x = cases.input(3, 4, dynamic=True)
    cases.inputs.append(tensor("pads", [4], np.int64))
    cases.add("Pad", x, "pads", cases.input())
    sessions = cases.sessions()
    for pads in [
        (0, 0, 0, 0),
        (1, 2, 3, 9),
        (-1, 2, 1, -3),
        (0, -5, 0, 2),
        (4, 0, -5, 0),
        (-3, 0, 0, 0),
    ]:
        cases.compare(sessions, {"pads": int64(*pads)}, tolerance=0)
    cases.compare(sessions, {"pads": int64(1, 0, 1, 0), x: random(0, 4)}, tolerance=0)
    for pads in [(-2, 0, -2, 0), (2**62, 0, 2**62, 0)]:
        with pytest.raises(Fail):
            sessions[0].run(None, cases.examples | {"pads": int64(*pads)})


def test_reflecting_more_than_there_is_fails_as_in_ort():
    cases = Cases()
    x = cases.input(5, dynamic=True)
    cases.add("Pad", x, cases.constant(int64(3, 0)), mode="reflect")
    for session in cases.check():
        with pytest.raises(InvalidArgument):
            session.run(None, {x: random(3)})


@pytest.mark.parametrize("layout", ["input", "channels_last"])
def test_resize(layout):
    cases = Cases()
    x = getattr(cases, layout)(2, 11, 6, 10, dynamic=True)
    targets = [[cases.constant(floats(1, 1, *scales))] for scales in ((2, 2), (0.6, 1.7))]
    targets += [["", cases.constant(int64(2, 11, *sizes))] for sizes in ((1, 25), (9, 4))]
    roundings = itertools.cycle(
        ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil", "floor")
    )
    for target, coordinates in itertools.product(
        targets, ("asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners")
    ):
        for more in ({"nearest_mode": next(roundings)}, {"mode": "linear"}):
            cases.add("Resize", x, "", *target, coordinate_transformation_mode=coordinates, **more)
    cases.add("Resize", x, "", cases.constant(floats(1, 1, 1.1, 1.09)), mode="linear")
    line = getattr(cases, layout)(2, 8, 7)
    cases.add("Resize", line, "", cases.constant(floats(3)), axes=[2], mode="linear")
    cases.check()


@pytest.mark.parametrize(("op", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_resize_of_old_opsets(op, opset):
    cases = Cases(opset)
    x = cases.input(1, 3, 5, 8)
    for mode, scale in itertools.product(("nearest", "linear"), (2, 1.5 if opset == 9 else 0.6)):
        cases.add(op, x, cases.constant(floats(1, 1, 2, scale)), mode=mode)
    cases.check()


def test_depth_and_space():
    cases = Cases()
    for x in (cases.input(2, 36, 6, 12, dynamic="all"), cases.channels_last(2, 36, 6, 12)):
        for side in (2, 3):
            cases.add("SpaceToDepth", x, blocksize=side)
            cases.add("DepthToSpace", x, blocksize=side)
            cases.add("DepthToSpace", x, blocksize=side, mode="CRD")
    cases.check(tolerance=0)


def test_norms():
    cases = Cases(21)
    sources = cases.input(2, 12, 5, 7, dynamic="all"), cases.input(2, 12, 301)
    for x in (*sources, cases.channels_last(2, 12, 19, 23, dynamic=True)):
        scale, bias, mean = (cases.weights(12) for _ in range(3))
        variance = cases.constant(np.abs(random(12)))
        cases.add("BatchNormalization", x, scale, bias, mean, variance, epsilon=0.01)
        cases.add("InstanceNormalization", x, scale, bias, epsilon=0.01)
        cases.add("GroupNormalization", x, scale, bias, num_groups=3)
    cases.check()
