"""The vector functions against a wider type, over the whole range of their own."""

import math

import numpy as np

from tests.compilers.embedded.expressions import INF, NAN, Model, dynamic, number, op, source

_TINY = np.finfo(np.float32).tiny


def _samples(dtype=np.float32):
    bits = np.dtype(f"u{np.dtype(dtype).itemsize}")
    infinity = int(np.array(INF, dtype).view(bits))
    every_magnitude = np.arange(0, infinity, infinity // 14_261, bits).view(dtype)
    right_angles = np.round(1.3 ** np.arange(70)) * (np.pi / 2)
    near_one = 1 + np.outer([1, -1], 0.5 ** np.arange(1, 54)).ravel()
    sizes = np.concatenate([every_magnitude, right_angles, near_one, [INF, NAN, 1, 0.5]])
    ranges = [np.linspace(*ends, 9001) for ends in ((-105, 90), (-6, 6), (-1, 1), (-746, 710))]
    return np.concatenate([sizes, -sizes, *ranges]).astype(dtype)


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


#: The function in a wider type, and the largest error allowed, in units in the last place.
FUNCTIONS = {
    np.float32: {
        "Exp": (np.exp, 2),
        "Log": (np.log, 2),
        "Tanh": (np.tanh, 6),
        "Erf": (np.vectorize(math.erf), 6),
        "Sigmoid": (_sigmoid, 4),
        "Softplus": (lambda x: np.logaddexp(x, 0), 4),
        "Sqrt": (np.sqrt, 0.5),
        **{name: (getattr(np, name.lower()), 1) for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh")},
        **{f"A{name}": (getattr(np, f"arc{name}"), 1) for name in ("sinh", "cosh", "tanh")},
        **{f"A{name}": (getattr(np, f"arc{name}"), 2.5) for name in ("sin", "cos", "tan")},
    },
    np.float64: {
        "Exp": (np.exp, 1.5),
        "Log": (np.log, 1.5),
        "Tanh": (np.tanh, 3),
        "Sigmoid": (_sigmoid, 3),
        "Sin": (np.sin, 3),
        "Cos": (np.cos, 3),
    },
}
_WIDER = {np.float32: np.float64, np.float64: np.longdouble}


def _assert_within(got, function, arguments, allowed, name):
    with np.errstate(all="ignore"):
        exact = function(*(x.astype(_WIDER[got.dtype.type]) for x in arguments))
        rounded = exact.astype(got.dtype)
    finite, tiny = np.isfinite(rounded), np.finfo(got.dtype).tiny
    np.testing.assert_array_equal(got[~finite], rounded[~finite], name)
    # Below the normal numbers, only the absolute error counts.
    unit = np.where(abs(exact) < tiny, tiny, np.spacing(abs(np.where(finite, rounded, 1))))
    errors = abs(got[finite] - exact[finite]) / unit[finite]
    assert errors.max() <= allowed, f"{name}{[x[finite][errors.argmax()] for x in arguments]}"


def test_errors_in_the_last_place(machine):
    inputs = {dtype: dynamic(_samples(dtype)) for dtype in FUNCTIONS}
    cases = [(name, dtype) for dtype, functions in FUNCTIONS.items() for name in functions]
    whole = Model([op(name, inputs[dtype]) for name, dtype in cases])
    results = machine(whole.proto).run(None, *whole.feeds())
    for got, (name, dtype) in zip(results, cases, strict=True):
        function, allowed = FUNCTIONS[dtype][name]
        _assert_within(got, function, inputs[dtype].examples, allowed, name)


def test_powers_and_remainders(machine):
    edges = np.float32([0, 1e-45, 0.5, 1, 2, 3, 4, 2.5, 2**24 - 1, 2**24, 3e38, INF, NAN])
    bases, exponents = (grid.ravel() for grid in np.meshgrid(*[np.append(edges, -edges)] * 2))
    samples = _samples()
    with np.errstate(all="ignore"):
        # These lead to results of every size.
        telling = np.resize(np.linspace(-104, 89, 997), len(samples)) / np.log(abs(samples))
        x = np.concatenate([bases, samples, samples, samples])
        y = np.concatenate([exponents, telling, np.round(telling), samples[::-1]], dtype=np.float32)
    constants = [0, 0.5, -0.5, -1, 4, 1.7]
    base, other = dynamic(x), dynamic(y)
    results = [op("Mod", base, other, fmod=1), op("Pow", base, other)]
    whole = Model(results + [op("Pow", base, number(constant)) for constant in constants])
    remainders, powers, *fixed = machine(whole.proto).run(None, *whole.feeds())
    _assert_within(remainders, np.fmod, (x, y), 0, "Mod")
    _assert_within(powers, np.power, (x, y), 0.6, "Pow")
    for got, constant in zip(fixed, constants, strict=True):
        _assert_within(got, np.power, (x, np.full_like(x, constant)), 2, "Pow")


def test_remainders_of_float64_are_exact(machine):
    edges = np.array([0, 5e-324, 0.1, 1, 3, 2.0**52 - 1, 2.0**53, 1e308, INF, NAN])
    sizes, periods = (grid.ravel() for grid in np.meshgrid(*[np.append(edges, -edges)] * 2))
    samples, steps = _samples(np.float64), np.linspace(0.001, 7, 2000)
    # Just under a multiple, the quotient rounds up to a whole number.
    multiples = np.nextafter(steps * np.round(np.geomspace(1, 2.0**54, 2000)), 0)
    x = np.concatenate([sizes, samples, multiples, -multiples])
    y = np.concatenate([periods, samples[::-1], steps, steps])
    whole = Model([op("Mod", dynamic(x), dynamic(y), fmod=1)])
    (got,) = machine(whole.proto).run(None, *whole.feeds())
    _assert_within(got, np.fmod, (x, y), 0, "Mod")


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
