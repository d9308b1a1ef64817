"""The kernel whose vectors run along the channels, against ONNX Runtime."""

import itertools

import pytest

from tests.compilers.embedded.image_cases import GEOMETRIES, Cases, conv
from tests.support import (
    random,
)


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_depthwise_at_every_width(geometry):
    cases = Cases()
    x = cases.channels_last(1, 35, 1, 1, dynamic=True)
    for taps, stride in itertools.product((3, 5, 7), (1, 2)):
        conv(cases, x, 35, 1, taps, taps, group=35, strides=[stride] * 2, pads=[taps // 2] * 4)
    sessions = cases.sessions(geometry=geometry, layout="channels_last")
    for width in (*range(1, 27), 600):
        cases.compare(sessions, {cases.inputs[0].name: random(2, width % 9 + 1, width, 35)})
