"""Winograd's method against ONNX Runtime."""

import itertools

import numpy as np
import pytest

from tests.compilers.embedded.image_cases import GEOMETRIES, WINOGRAD_TOLERANCE, Cases, conv
from tests.support import (
    random,
)


@pytest.mark.parametrize(
    ("geometry", "points"),
    [*((g, "6") for g in GEOMETRIES), ("8x16", "4"), ("16x32", "8"), ("8x16", "8"), ("8x16", "10")],
)
def test_winograd_at_every_edge_of_a_tile(geometry, points):
    cases, largest = Cases(), int(points) - 1
    images = cases.channels_last(1, 19, 1, 1, dynamic=True)
    lines = cases.channels_last(1, 32, 1, dynamic=True)
    for taps, dilation in {(2, 1), (3, 1), (3, 2), (min(5, largest), 3), (largest, 1)}:
        reach = (taps - 1) * dilation
        pads = [reach // 2, reach, reach - reach // 2, 1]
        y = conv(
            cases, images, 21, 19, taps, taps, pads=pads, dilations=[dilation] * 2, checked=False
        )
        cases.add("LeakyRelu", cases.apply("Add", y, cases.weights(21, 1, 1)))
        conv(cases, lines, 48, 32, taps, pads=pads[::2], dilations=[dilation], bias=taps % 2)
    conv(cases, images, 8, 19, 2, 3, pads=[1] * 4)
    conv(cases, cases.input(1, 600, 5, 9), 70, 600, 3, 3)
    sessions = cases.sessions(geometry=geometry, winograd=points, layout="channels_last")
    for size in (*range(1, 14), 70):
        feeds = random(size % 3, size, size * 3 % 14 + 30 * (size > 13), 19), random(2, size**2, 32)
        feed = {i.name: x for i, x in zip(cases.inputs, feeds, strict=False)}
        cases.compare(sessions, feed, WINOGRAD_TOLERANCE)


@pytest.mark.parametrize("threads", [1, 2])
def test_winograd_is_the_default_and_keeps_nan_and_infinity_in_place(threads):
    cases = Cases()
    x = cases.input(1, 64, 40, 40)
    conv(cases, x, 64, 64, 3, 3, pads=[1] * 4)
    sessions = cases.check(WINOGRAD_TOLERANCE, threads=threads)
    direct = cases.sessions(winograd="off", layout="channels_last")[0]
    assert not np.array_equal(*(s.run(None, cases.examples)[0] for s in (sessions[0], direct)))
    for value, corner in itertools.product((np.nan, np.inf), (0, 17, 39)):
        spoilt = cases.examples[x].copy()
        spoilt[0, 5, corner, corner] = value
        cases.compare(sessions, {x: spoilt}, WINOGRAD_TOLERANCE)
