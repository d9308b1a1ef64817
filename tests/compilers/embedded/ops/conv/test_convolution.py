"""Conv against ONNX Runtime, with every buffer against a guard page."""

import itertools

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from tests.compilers.embedded.expressions import follows_recent_ort
from tests.compilers.embedded.image_cases import GEOMETRIES, WINOGRAD_TOLERANCE, Cases, conv
from tests.support import (
    int64,
    model,
    node,
    ort_session,
    provider_session,
    random,
)


@pytest.mark.parametrize(
    ("geometry", "guard"), list(zip(GEOMETRIES, ("end", "start") * 2, strict=True))
)
def test_each_kernel_with_random_attributes(geometry, guard, monkeypatch):
    monkeypatch.setenv("_OMEP_GUARD_PAGES", guard)
    cases, rng = Cases(), np.random.default_rng(GEOMETRIES.index(geometry))
    # Groups, and each one's channels and columns.
    kinds = [(1, 1, 20), (1, 3, 24), (1, 17, 33), (1, 150, 21), (1, 40, 1), (1, 37, 2)]
    kinds += [
        (3, 5, 7),
        (2, 16, 32),
        (4, 1, 2),
        (3, 1, 1),
        (37, 1, 1),
        (32, 1, 1),
        (35, 4, 4),
        (1, 1, 1),
        (6, 1, 1),
    ]
    for (groups, channels, columns), rank in itertools.product(kinds, (1, 2, 2)):
        kernel, strides, dilations = (rng.integers(1, n, rank) for n in (6, 4, 3))
        sizes = (kernel - 1) * dilations + rng.integers(1, 30, rank)
        source = cases.channels_last if rng.integers(2) else cases.input
        shape = [int(rng.integers(1, 3)), groups * channels, *sizes.tolist()]
        conv(
            cases,
            source(*shape, dynamic=rng.integers(2)),
            *(groups * columns, channels, *kernel),
            bias=rng.integers(2),
            group=groups,
            strides=strides.tolist(),
            dilations=dilations.tolist(),
            pads=rng.integers(0, 5, 2 * rank).tolist(),
        )
    cases.check(geometry=geometry, winograd="off", layout="channels_last")


def test_auto_pad_long_kernels_and_run_time_weights():
    cases = Cases()
    x = cases.input(2, 8, 11, 12, dynamic=True)
    for mode, stride, taps in itertools.product(
        ("SAME_UPPER", "SAME_LOWER", "VALID"), (1, 3), (2, 3)
    ):
        conv(cases, x, 8, 8, taps, taps, auto_pad=mode, strides=[stride] * 2)
    conv(cases, cases.input(2, 1, 3000), 34, 1, 1200, strides=[160], pads=[600, 600])
    conv(cases, cases.input(1, 16, 300), 32, 8, 128, group=2, pads=[64, 64])
    conv(cases, cases.input(1, 3, 64, 64), 48, 3, 16, 16, strides=[16, 16])
    cases.add("Conv", x, cases.input(12, 8, 3, 3), cases.input(12))
    cases.add("Conv", cases.input(1, 700, 3, 100), cases.input(133, 700, 1, 1))
    cases.add("Conv", cases.input(1, 140, 4, 5), cases.input(130, 70, 3, 3), group=2, pads=[1] * 4)
    cases.add("Conv", cases.input(1, 70, 30, 30), cases.input(64, 70, 3, 3))
    for value, first in ((0, 0), (1, 0), (0, 1)):
        pads = cases.constant(int64(first, 0, 1, -1, 0, 0, 0, 2))
        conv(cases, cases.apply("Pad", x, pads, cases.constant(np.float32(value))), 8, 8, 3, 3)
    cases.add("Conv", x, cases.input(8, 1, 3, 3), cases.input(8), group=8)
    cases.add("ConvTranspose", x, cases.input(8, 5, 2, 2), cases.input(5), strides=[2, 2])
    sessions = cases.check()
    for shape in [(0, 8, 5, 5), (1, 8, 3, 3), (1, 8, 13, 4)]:
        cases.compare(sessions, {x: random(*shape)})


def test_a_small_network_on_every_machine(machine):
    cases = Cases()
    x = conv(cases, cases.input(1, 3, 41, 50), 32, 3, 3, 3, strides=[2, 2], checked=False)
    x = conv(cases, cases.apply("Relu", x), 32, 32, 3, 3, pads=[1] * 4, checked=False)
    x = conv(cases, x, 32, 1, 3, 3, group=32, checked=False)
    conv(cases, cases.apply("MaxPool", x, kernel_shape=[2, 2]), 10, 32, 1, 1)
    whole = cases.model()
    cases.compare((machine(whole), ort_session(whole)), tolerance=WINOGRAD_TOLERANCE)


@pytest.mark.parametrize(
    ("op", "shape", "error"),
    [
        ("Conv", (1, 2, 1), InvalidArgument),
        ("Conv", (1, 2, 0), InvalidArgument),
        ("Conv", (1, 3, 9), Fail),
        ("ConvTranspose", (1, 2, 0), InvalidArgument),
        ("ConvTranspose", (1, 3, 9), InvalidArgument),
    ],
)
@follows_recent_ort
def test_bad_shapes_fail_as_in_ort(op, shape, error):
    cases = Cases()
    x = cases.input(1, 2, 9, dynamic="all")
    conv(cases, x, 2, 2, 4, op=op, pads=[1, 1] if op == "Conv" else [2, 2])
    for session in cases.check():
        with pytest.raises(error):
            session.run(None, {x: random(*shape)})


def test_three_spatial_axes_stay_on_ort():
    weights = {"w": random(2, 2, 2, 2, 2)}
    session = provider_session(
        model([node("Conv", "x w", "y")], {"x": [1, 2, 3, 3, 3]}, "y", weights)
    )
    (left,) = session.report().left_on_ort
    assert "spatial axes" in left.reason
