"""The vector functions against float64, over the whole range of float32."""

import math

import numpy as np

from tests.compilers.embedded.expressions import INF, NAN, Model, dynamic, op

_TINY = np.finfo(np.float32).tiny


def _samples():
    every_magnitude = np.arange(0, 0x7F800000, 150_001, np.uint32).view(np.float32)
    parts = every_magnitude, -every_magnitude, np.linspace(-105, 90, 9001), np.linspace(-6, 6, 9001)
    return np.concatenate([*parts, [INF, -INF, NAN, 1, -0.0]]).astype(np.float32)


#: The function in float64, and the largest error allowed, in units in the last place.
FUNCTIONS = {
    "Exp": (np.exp, 2),
    "Log": (np.log, 2),
    "Tanh": (np.tanh, 6),
    "Erf": (np.vectorize(math.erf), 6),
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 4),
    "Softplus": (lambda x: np.logaddexp(x, 0), 4),
    "Sqrt": (np.sqrt, 0.5),
}


def test_errors_in_the_last_place(machine):
    x = dynamic(samples := _samples())
    whole = Model([op(name, x) for name in FUNCTIONS])
    results = machine(whole.proto).run(None, *whole.feeds())
    for got, (name, (function, allowed)) in zip(results, FUNCTIONS.items(), strict=True):
        with np.errstate(all="ignore"):
            exact = function(samples.astype(np.float64))
            rounded = exact.astype(np.float32)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(got[~finite], rounded[~finite], name)
        # Below the normal numbers, only the absolute error counts.
        unit = np.where(abs(exact) < _TINY, _TINY, np.spacing(abs(np.where(finite, rounded, 1))))
        errors = abs(got[finite] - exact[finite]) / unit[finite]
        assert errors.max() <= allowed, f"{name}({samples[finite][errors.argmax()]})"


def test_softmax_keeps_small_probabilities(machine):
    logits = np.stack([np.zeros(800), np.linspace(-80, 0, 800)], 1).astype(np.float32)
    whole = Model([op("Softmax", dynamic(logits))])
    (got,) = machine(whole.proto).run(None, *whole.feeds())
    powers = np.exp(logits.astype(np.float64))
    np.testing.assert_allclose(got, powers / powers.sum(1, keepdims=True), rtol=1e-5)
