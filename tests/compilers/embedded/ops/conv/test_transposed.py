"""ConvTranspose against ONNX Runtime."""

import itertools

import numpy as np
import pytest

from tests.compilers.embedded.image_cases import GEOMETRIES, Cases, conv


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
