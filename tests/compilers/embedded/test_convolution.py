"""Conv and ConvTranspose against ONNX Runtime, with every buffer against a guard page."""

import itertools

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from tests.compilers.embedded.expressions import follows_recent_ort
from tests.compilers.embedded.image_cases import GEOMETRIES, Cases
from tests.support import (
    compiled_session,
    int64,
    model,
    node,
    ort_session,
    provider_session,
    random,
)

#: The share of the largest value that the documentation promises for a layer.
WINOGRAD_TOLERANCE = 1e-4


def conv(cases, x, *shape, bias=True, op="Conv", checked=True, **attributes):
    count = shape[0] if op == "Conv" else shape[1] * attributes.get("group", 1)
    operands = [x, cases.weights(*shape), *[cases.weights(count)] * bias]
    return (cases.add if checked else cases.apply)(op, *operands, **attributes)


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_every_edge_of_the_register_tile(geometry):
    cases, lanes = Cases(), int(geometry.split("x")[0])
    x = cases.channels_last(1, 9, 1, dynamic=True)
    for vectors, ragged in itertools.product(range(1, 8), (0, 1)):
        conv(cases, x, vectors * lanes - ragged, 9, 3, pads=[1, 1], bias=vectors % 2)
    sessions = cases.sessions(geometry=geometry, winograd="off")
    for length in (*range(1, 19), 47, 300, 1001):
        cases.compare(sessions, {cases.inputs[0].name: random(1, length, 9)})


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
    cases.check(geometry=geometry, winograd="off")


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_depthwise_at_every_width(geometry):
    cases = Cases()
    x = cases.channels_last(1, 35, 1, 1, dynamic=True)
    for taps, stride in itertools.product((3, 5, 7), (1, 2)):
        conv(cases, x, 35, 1, taps, taps, group=35, strides=[stride] * 2, pads=[taps // 2] * 4)
    sessions = cases.sessions(geometry=geometry)
    for width in (*range(1, 27), 600):
        cases.compare(sessions, {cases.inputs[0].name: random(2, width % 9 + 1, width, 35)})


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
    sessions = cases.sessions(geometry=geometry, winograd=points)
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
    direct = cases.sessions(winograd="off")[0]
    assert not np.array_equal(*(s.run(None, cases.examples)[0] for s in (sessions[0], direct)))
    for value, corner in itertools.product((np.nan, np.inf), (0, 17, 39)):
        spoilt = cases.examples[x].copy()
        spoilt[0, 5, corner, corner] = value
        cases.compare(sessions, {x: spoilt}, WINOGRAD_TOLERANCE)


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


@pytest.mark.parametrize("geometry", GEOMETRIES[:2])
def test_what_follows_a_convolution(geometry):
    cases = Cases()
    x = cases.channels_last(2, 32, 9, 13, dynamic=True)
    kinds = [((32, 32, 1, 1), 1), ((32, 32, 3, 3), 1), ((32, 1, 3, 3), 32), ((32, 8, 1, 1), 4)]
    parts = []
    for shape, group in kinds:
        a, b, c = (
            conv(cases, x, *shape, group=group, pads=[shape[2] // 2] * 4, checked=False)
            for _ in range(3)
        )
        residual = cases.apply("Relu", cases.apply("Add", a, x))
        cases.add("Transpose", residual, perm=[0, 2, 3, 1])
        parts += [b, cases.apply("Mul", c, cases.weights(32, 1, 1))]
    cases.add("Concat", *parts, axis=1)
    cases.add("Concat", *(conv(cases, x, 5, 32, 1, 1, checked=False) for _ in range(2)), axis=2)
    cases.check(geometry=geometry)


@pytest.mark.parametrize(("geometry", "winograd"), [("16x32", "off"), ("8x16", "6")])
def test_transposed(geometry, winograd):
    cases, rng = Cases(), np.random.default_rng(GEOMETRIES.index(geometry))
    # Taps, stride, dilation and groups.
    kinds = [(2, 2, 1, 1), (4, 2, 1, 1), (8, 4, 1, 1), (3, 1, 1, 1), (3, 2, 1, 1), (1, 2, 1, 1)]
    kinds += [(3, 2, 2, 1), (4, 3, 2, 2), (4, 2, 1, 12)]
    for (taps, stride, dilation, groups), rank in itertools.product(kinds, (1, 2)):
        x = cases.input(2, 12, *rng.integers(5, 12, rank).tolist(), dynamic=rng.integers(2))
        conv(
            cases,
            x,
            *(12, rng.choice([1, 10]) if groups < 12 else 1, *[taps] * rank),
            op="ConvTranspose",
            bias=rng.integers(2),
            group=groups,
            strides=[stride] * rank,
            dilations=[dilation] * rank,
            pads=rng.integers(0, 3, 2 * rank).tolist(),
            output_padding=rng.integers(0, stride, rank).tolist(),
        )
    x = cases.input(1, 4, 5, 6)
    for more in (
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER"},
        {"output_shape": [10, 11]},
    ):
        conv(cases, x, 4, 3, 3, 3, op="ConvTranspose", strides=[2, 2], **more)
    cases.check(geometry=geometry, winograd=winograd)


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


def test_auto_placement_takes_a_strided_stack_of_dynamic_length_whole():
    cases = Cases()
    x = conv(cases, cases.input(1, 1, 4000, dynamic=True), 128, 1, 10, strides=[5], checked=False)
    for _ in range(6):
        x = conv(cases, cases.apply("Relu", x), 128, 128, 3, strides=[2], checked=False)
    cases.add("Relu", x)
    whole = cases.model()
    cases.compare((compiled_session(whole, placement="auto"), ort_session(whole)))


def test_auto_placement_leaves_a_lone_pointwise_layer_whose_transposes_cost_more():
    cases = Cases()
    conv(cases, cases.input(1, 16, 8000), 16, 16, 1)
    assert not provider_session(cases.model(), placement="auto").report().regions


def test_three_spatial_axes_stay_on_ort():
    weights = {"w": random(2, 2, 2, 2, 2)}
    session = provider_session(
        model([node("Conv", "x w", "y")], {"x": [1, 2, 3, 3, 3]}, "y", weights)
    )
    (left,) = session.report().left_on_ort
    assert "spatial axes" in left.reason
