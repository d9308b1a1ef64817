"""The vector functions against float64, over the whole range of float32."""

import math

import numpy as np

from tests.compilers.embedded.expressions import INF, NAN, Model, dynamic, number, op, source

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


def gelu_spellings(x):
    half, one = number(0.5), number(1)
    divided = op("Add", op("Erf", op("Div", x, number(math.sqrt(2)))), one)
    gates = [op("Add", one, op("Erf", op("Mul", number(math.sqrt(0.5)), x))) for _ in range(2)]
    return [
        op("Gelu", x),
        op("Mul", op("Mul", x, divided), half),
        op("Mul", gates[0], op("Mul", half, x)),
        op("Mul", x, op("Mul", gates[1], half)),
    ]


def test_gelu_is_good_to_the_last_places_of_its_input(machine):
    samples = _samples()
    whole = Model(gelu_spellings(dynamic(samples)))
    with np.errstate(all="ignore"):
        exact = samples * np.vectorize(math.erfc)(-samples.astype(np.float64) / math.sqrt(2)) / 2
    for got in machine(whole.proto).run(None, *whole.feeds()):
        finite = np.isfinite(exact)
        np.testing.assert_array_equal(got[~finite], exact[~finite])
        assert np.all(abs(got[finite] - exact[finite]) <= 3e-7 * abs(samples[finite]) + _TINY)
        assert not got[finite & (samples < -6)].any()


def test_only_a_true_gelu_becomes_one():
    x, other = dynamic((9,)), dynamic((9,))
    assert all("erf_f32" not in source([spelling]) for spelling in gelu_spellings(x))

    def near_miss(value=x, root=2.0, one=1, half=0.5):
        gate = op("Add", op("Erf", op("Div", x, number(math.sqrt(root)))), number(one))
        return op("Mul", op("Mul", value, gate), number(half))

    misses = [near_miss(other), near_miss(root=2.001), near_miss(one=2), near_miss(half=0.4)]
    assert "gelu_f32" not in source(misses)


def test_a_product_with_a_sigmoid(machine):
    x = dynamic(samples := _samples())
    whole = Model([op("Mul", op("Sigmoid", x), x)])
    assert "gated_f32" in source(whole.results)
    with np.errstate(all="ignore"):
        exact = samples / (1 + np.exp(-samples.astype(np.float64)))
    (got,) = machine(whole.proto).run(None, *whole.feeds())
    np.testing.assert_allclose(got, exact, rtol=6e-6, atol=1e-36)
    np.testing.assert_allclose(got[abs(samples) < 3], exact[abs(samples) < 3], 6e-7, 1e-36)


def test_softmax_keeps_small_probabilities(machine):
    logits = np.stack([np.zeros(800), np.linspace(-80, 0, 800)], 1).astype(np.float32)
    whole = Model([op("Softmax", dynamic(logits))])
    (got,) = machine(whole.proto).run(None, *whole.feeds())
    powers = np.exp(logits.astype(np.float64))
    np.testing.assert_allclose(got, powers / powers.sum(1, keepdims=True), rtol=1e-5)
