"""Normalizations over channels, against ONNX Runtime."""

import numpy as np

from tests.compilers.embedded.image_cases import Cases
from tests.support import random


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
