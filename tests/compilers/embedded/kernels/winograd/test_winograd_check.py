"""Winograd's method never lets one window's inputs spoil another's result."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from omep.compilers.embedded.compiler import EmbeddedCompiler
from omep.options import parse_options
from omep.planning.tuning import trial
from tests.compilers.embedded.image_cases import Cases
from tests.support import compiled_session, ort_session, random

#: What the documentation promises: of the window's largest input times the filter's magnitudes.
BOUND = 1e-4
CHANNELS, FILTERS = 35, 24
#: The input's size, the kernel's, the dilation, and the padding before and after.
LAYERS = [
    ((29, 34), (3, 3), 1, (1, 1)),
    ((19, 23), (5, 5), 1, (2, 2)),
    ((21, 22), (3, 3), 2, (2, 2)),
    ((400,), (3,), 1, (2, 0)),
    ((400,), (5,), 3, (12, 0)),
]


class Layers:
    def __init__(self, layers=LAYERS, weights=None):
        """Without ``weights`` they are constants; else they are inputs too."""
        self.cases, self.layers, self.inputs, self.weights = Cases(), layers, [], []
        self.bias = random(FILTERS)
        for size, kernel, dilation, pads in layers:
            shape, rank = (FILTERS, CHANNELS, *kernel), len(kernel)
            self.inputs.append(x := self.cases.input(3, CHANNELS, *size, dynamic=True))
            self.weights.append(w := (weights or Cases.weights)(self.cases, *shape))
            attributes = {"dilations": [dilation] * rank, "pads": np.repeat(pads, rank).tolist()}
            self.cases.add("Conv", x, w, self.cases.constant(self.bias), **attributes)

    def feed(self, change):
        feed = {name: x.copy() for name, x in self.cases.examples.items()}
        for name in self.inputs:
            change(feed[name])
        return feed

    def check(self, sessions, feed):
        """Against the bound, which for a window of zeros is 0."""
        got, wanted = (session.run(None, feed) for session in sessions)
        for layer, x, w, a, b in zip(
            self.layers, self.inputs, self.weights, got, wanted, strict=True
        ):
            _, kernel, dilation, pads = layer
            rank, weights = len(kernel), (self.cases.constants | feed)[w]
            pixels = np.pad(np.abs(feed[x]).max(1), [(0, 0), *[pads] * rank])
            spans = [(taps - 1) * dilation + 1 for taps in kernel]
            windows = sliding_window_view(pixels, spans, range(1, rank + 1))
            windows = windows[(..., *[slice(None, None, dilation)] * rank)]
            largest = windows.max(tuple(range(-rank, 0)))[:, None].astype(float)
            sums = np.abs(weights).reshape(FILTERS, -1).sum(1).reshape(-1, *[1] * rank)
            allowed = BOUND * largest * sums + (largest > 0) * 1e-4
            is_finite = np.isfinite(b)
            np.testing.assert_array_equal(np.isfinite(a), is_finite, err_msg=str(layer))
            assert (np.abs(a[is_finite] - b[is_finite]) <= allowed[is_finite]).all(), layer
        return got


def silence(x):
    x[0, ..., 5:16] = 0
    x[1, :, 3:] = 0
    x[2] *= np.abs(random(*x.shape[2:])) > 1.5


def marked(value):
    def change(x):
        for position in (0, 9, -1):
            x[(1, position, *[position] * (x.ndim - 2))] = value

    return change


def contrast(ratio):
    def change(x):
        x[..., ::11] *= ratio

    return change


@pytest.mark.parametrize(
    ("geometry", "points", "threads"), [("8x16", "6", 2), ("16x32", "8", 1), ("4x32", "10", 2)]
)
def test_each_result_errs_by_its_own_window(geometry, points, threads):
    layers = Layers([layer for layer in LAYERS if points != "10" or len(layer[0]) == 1])
    sessions = layers.cases.sessions(
        threads, geometry=geometry, winograd=points, layout="channels_last"
    )
    clean = layers.check(sessions, layers.cases.examples)
    for change in (silence, *map(contrast, (10, 25, 1e3, 1e6))):
        layers.check(sessions, layers.feed(change))
    for value in (-9999, 1e30, np.nan, -np.inf):
        spoilt = layers.check(sessions, layers.feed(marked(value)))
        for ours, before in zip(spoilt, clean, strict=True):
            # Only the tiles at fault are computed another way.
            np.testing.assert_array_equal(ours[::2], before[::2])
            assert (ours[1] == before[1]).mean() > 0.4


def test_a_marker_is_found_beside_a_channel_in_other_units():
    layers = Layers(LAYERS[:1], Cases.input)
    sessions = layers.cases.sessions(winograd="6", layout="channels_last")
    feed, (x,), (w,) = layers.feed(marked(1e5)), layers.inputs, layers.weights
    feed[x][:, 3] *= 1e6
    feed[w][:, 3] /= 1e6
    got, wanted = (session.run(None, feed)[0] for session in sessions)
    np.testing.assert_allclose(got[..., 11:20, 11:20], wanted[..., 11:20, 11:20], 0, 1e-3)


def test_filters_of_one_sign_or_with_many_zeros_are_computed_directly():
    layers = Layers([LAYERS[0], LAYERS[3]], Cases.input)
    session = layers.cases.sessions(winograd="6", layout="channels_last")[0]
    direct = layers.cases.sessions(winograd="off", layout="channels_last")[0]

    def is_direct(change):
        feed = layers.feed(lambda x: None)
        for name in layers.weights:
            change(feed[name])
        results = zip(session.run(None, feed), direct.run(None, feed), strict=True)
        (answer,) = {np.array_equal(a, b, equal_nan=True) for a, b in results}
        return answer

    assert not is_direct(lambda w: None)
    assert not is_direct(lambda w: w[5].fill(0))
    for column, sign in itertools.product((0, FILTERS - 1), (1, -1)):
        assert is_direct(lambda w, f=column, s=sign: np.copysign(w[f], s, out=w[f]))
    assert is_direct(lambda w: w[7, ..., -1].fill(0))
    assert is_direct(lambda w: w[20, 2:].fill(0))
    assert is_direct(lambda w: w[9, -1, ..., 0].fill(np.inf))


def test_sums_of_non_negative_terms_keep_their_sign_with_default_options():
    cases = Cases()
    x = cases.input(1, 32, 40, 40)
    cases.examples[x] = cases.examples[x] ** 2 * (random(1, 32, 40, 40, seed=9) > 2)
    cases.add("Conv", x, cases.constant(np.maximum(random(32, 32, 3, 3) - 1, 0)), pads=[1] * 4)
    got, wanted = (session.run(None, cases.examples)[0] for session in cases.sessions())
    assert (wanted == 0).any()
    np.testing.assert_allclose(got, wanted, 1e-5, 0)


def test_the_option_overrides_a_tuned_choice_and_changes_the_key(tmp_path):
    layers = Layers(LAYERS[:1])
    whole, feed = layers.cases.model(), layers.cases.examples
    with trial((("winograd", "6"), ("layout", "channels_last"))):
        session = compiled_session(whole, winograd="off", dump_dir=tmp_path)
    layers.check((session, ort_session(whole)), feed)
    text = max(tmp_path.rglob("*.ir")).read_text()
    assert "call direct_conv" in text
    assert "call winograd" not in text
    keys = {EmbeddedCompiler(parse_options({"winograd": w})).identity() for w in ("auto", "off")}
    assert len(keys) == 2
