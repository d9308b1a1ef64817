"""The direct kernel against ONNX Runtime, with every buffer against a guard page."""

import itertools

import pytest

from tests.compilers.embedded.image_cases import GEOMETRIES, Cases, conv
from tests.support import (
    random,
)


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_every_edge_of_the_register_tile(geometry):
    cases, lanes = Cases(), int(geometry.split("x")[0])
    x = cases.channels_last(1, 9, 1, dynamic=True)
    for vectors, ragged in itertools.product(range(1, 8), (0, 1)):
        conv(cases, x, vectors * lanes - ragged, 9, 3, pads=[1, 1], bias=vectors % 2)
    sessions = cases.sessions(geometry=geometry, winograd="off", layout="channels_last")
    for length in (*range(1, 19), 47, 300, 1001):
        cases.compare(sessions, {cases.inputs[0].name: random(1, length, 9)})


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
    cases.check(geometry=geometry, layout="channels_last")
