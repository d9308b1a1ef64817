"""Pad against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from tests.compilers.embedded.image_cases import Cases
from tests.support import int64, random, tensor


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
