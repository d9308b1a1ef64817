"""The kernel whose vectors run along the pixels, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

from tests.compilers.embedded.image_cases import Cases, conv
from tests.support import ort_session, random


def assert_all_planar(folder, count):
    text = max(folder.rglob("*.ir")).read_text()
    assert text.count("call planar_conv") == count


@pytest.mark.parametrize(("geometry", "guard"), [("8x16", "end"), ("16x32", "start")])
def test_random_attributes_at_every_width(geometry, guard, monkeypatch, tmp_path):
    monkeypatch.setenv("_OMEP_GUARD_PAGES", guard)
    cases, rng = Cases(), np.random.default_rng(len(geometry))
    images, lines = cases.input(2, 12, 9, 9, dynamic=True), cases.input(2, 12, 9, dynamic=True)
    sources = [(images, 2), (lines, 1), (cases.channels_last(2, 12, 9, 21), 2)]
    # Groups, and each one's columns.
    kinds = [(1, 1), (1, 2), (1, 7), (2, 3), (2, 5), (4, 4), (12, 1), (12, 2)]
    for (x, rank), (groups, columns) in itertools.product(sources, kinds):
        kernel, strides, dilations = (rng.integers(1, n, rank).tolist() for n in (5, 4, 3))
        attributes = {"strides": strides, "pads": rng.integers(0, 4, 2 * rank).tolist()}
        shape = groups * columns, 12 // groups, *kernel
        conv(cases, x, *shape, bias=columns % 2, group=groups, dilations=dilations, **attributes)
    # These read the input where it lies.
    conv(cases, images, 3, 12, 1, 1)
    conv(cases, images, 12, 1, 3, 2, group=12, pads=[1, 0, 2, 0])
    conv(cases, lines, 6, 4, 5, group=3, dilations=[2], pads=[8, 0])
    for op, (x, rank) in itertools.product(("MaxPool", "AveragePool"), sources):
        cases.add(op, x, kernel_shape=[3] * rank, strides=[2] * rank, pads=[1] * 2 * rank)
    sessions = cases.sessions(geometry=geometry, layout="planar", dump_dir=tmp_path)
    assert_all_planar(tmp_path, len(cases.outputs))
    for size in (*range(7, 36), 70, 150):
        height = size if size > 36 else 7 + size % 5
        feed = {images: random(size % 3, 12, height, size), lines: random(2, 12, size**2 - 42)}
        cases.compare(sessions, feed)


@pytest.mark.parametrize("machine", ["8x16", "portable"], indirect=True)
def test_tall_images_narrower_than_a_vector(machine):
    cases = Cases()
    x = cases.input(2, 4, 9, 5, dynamic=True)
    conv(cases, x, 4, 1, 1, 3, group=4, strides=[2, 1], pads=[0, 1, 0, 1])
    conv(cases, x, 3, 4, 3, 2, dilations=[1, 2], pads=[2, 9, 1, 0])
    cases.add("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)
    whole = cases.model()
    sessions = machine(whole), ort_session(whole)
    # The tallest are cut into blocks, which start in mid-row.
    for height, width in itertools.product((1, 4, 1500), (1, 2, 3, 5, 7)):
        cases.compare(sessions, {x: random(2, 4, height, width)})


def test_what_follows_it_on_every_machine(machine):
    cases = Cases()
    x = cases.input(2, 3, 40, 64)
    a, b, c = (conv(cases, x, 3, 3, k, k, pads=[k // 2] * 4, checked=False) for k in (3, 1, 5))
    residual = cases.apply("Relu", cases.apply("Add", a, x))
    pooled = cases.apply("MaxPool", residual, kernel_shape=[2, 2], strides=[2, 2])
    conv(cases, pooled, 5, 3, 3, 3, strides=[2, 2])
    cases.add("Concat", b, cases.apply("Mul", c, cases.weights(3, 1, 1)), axis=1)
    whole = cases.model()
    cases.compare((machine(whole), ort_session(whole)))
