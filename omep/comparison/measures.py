"""How far one engine's outputs are from another's, and whether that is too far."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from omep.graph.model import Array

#: For float32, as a share of an output's largest value.
TOLERANCE = 1e-3
#: Below this, an output is the rounding error of terms that cancel.
_NEGLIGIBLE = 1e-6
#: A value beyond this is a mask, which would hide any error in the values beside it.
_MASK = 1e30
#: How much further than ORT's own nudged answers another engine's may lie.
_MARGIN = 1.5


def relative_error(got: Any, want: Any, least_scale: float = 0.0) -> float:
    """The largest difference, over the largest value wanted; for lists, the worst of them.

    It is infinite where types, shapes, texts, NaNs or infinities differ.
    """
    pairs = zip(_arrays(got), _arrays(want), strict=False)
    return max(_largest_error(ours, theirs, least_scale) for ours, theirs in pairs)


def with_padded_rows(actual: Sequence[Any], expected: Sequence[Any]) -> list[Any]:
    """The outputs with ORT's values in each row of zeros, which ``padding=skip`` may write."""

    def filled(got: Any, want: Any) -> Any:
        if not (isinstance(got, np.ndarray) and got.ndim > 1 and got.shape == np.shape(want)):
            return got
        # An output with one number for each token has no axis for the row.
        is_zero = ~got.any(axis=-1, keepdims=True) if got.ndim > 2 else got == 0
        return np.where(is_zero, want, got)

    return list(map(filled, actual, expected))


def differs_between_runs(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two runs on the same inputs show that a model is random."""
    return relative_error(first, second) > TOLERANCE / 10


def worst_cosine(actual: Sequence[Any], expected: Sequence[Any]) -> float | None:
    """The least cosine similarity of any sample of any float output; ``None`` if there is none."""
    cosines = []
    for got, want in _comparable_floats(actual, expected):
        error, values = _errors(got, want)
        # Samples that are single numbers have no direction, so they count together.
        samples = len(want) if want.ndim > 1 and want[0].size > 1 else 1
        pair = np.stack([values + error, values]).reshape(2, samples, -1)
        for ours, theirs in zip(*pair, strict=True):
            lengths = np.linalg.norm(ours) * np.linalg.norm(theirs)
            cosines.append(ours @ theirs / lengths if lengths else np.array_equal(ours, theirs))
    return min(map(float, cosines), default=None)


def top1_agreement(actual: Sequence[Any], expected: Sequence[Any]) -> float | None:
    """The share of the first float output's rows that are largest in the same place."""
    for got, want in _comparable_floats(actual, expected):
        if want.ndim and want.shape[-1] > 1:
            return float(np.mean(got.argmax(-1) == want.argmax(-1)))
        break
    return None


def _comparable_floats(actual: Any, expected: Any) -> Iterator[tuple[Array, Array]]:
    for got, want in zip(_arrays(actual), _arrays(expected), strict=False):
        if want.dtype.kind == "f" and want.size and not _mismatch(got, want):
            yield got, want


def disagreement(
    actual: Sequence[Any],
    expected: Sequence[Any],
    tolerance: float = TOLERANCE,
    nudged: Iterable[Sequence[Any]] = (),
) -> str | None:
    """How the first output that is wrong differs, or ``None``.

    Floats must be within the tolerance, and all else equal. An output that is not still passes if
    it lies about as near as ``nudged``: ORT's answers when its roundings fall another way. Those
    are drawn only while they are needed.
    """
    suspects = [
        _Suspect(index, place, got, want, words)
        for index, outputs in enumerate(zip(actual, expected, strict=True))
        for place, (got, want) in enumerate(zip(*map(_arrays, outputs), strict=False))
        if (words := _difference(got, want, tolerance))
    ]
    for answer in nudged if suspects else ():
        suspects = [suspect for suspect in suspects if not suspect.is_excused_by(answer)]
        if not suspects:
            break
    return suspects[0].describe() if suspects else None


def _arrays(value: Any) -> Iterator[Array]:
    """A tensor, or the tensors of a sequence or a map, after its length or its keys."""
    if isinstance(value, dict):
        keys = sorted(value)
        yield np.array([str(key) for key in keys])
        yield np.array([value[key] for key in keys])
    elif isinstance(value, list | tuple):
        yield np.empty((len(value), 0), object)
        for item in value:
            yield from _arrays(item)
    else:
        yield np.asarray(value)


def _mismatch(got: Array, want: Array) -> str | None:
    """A difference that has no size."""
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
    if want.dtype.kind not in "fiub":
        return None if np.array_equal(got, want) else "has other values"
    special = ~(np.isfinite(want) & np.isfinite(got))
    if not np.array_equal(got[special], want[special], equal_nan=True):
        return "has NaN or infinity in other places"
    return None


def _errors(got: Array, want: Array) -> tuple[Array, Array]:
    """The signed errors and the values wanted, in float64, where masks and NaNs count as 0.

    A mask's own error is scaled as if it were the largest of the other values.
    """
    with np.errstate(all="ignore"):
        exact = want.astype(np.float64)
        error = np.where(np.isfinite(exact), got - exact, 0)
        values = np.where(np.abs(exact) < _MASK, exact, 0)
        scale = np.abs(values).max(initial=0) or 1.0
        return np.where(np.abs(exact) >= _MASK, error / np.abs(exact) * scale, error), values


def _largest(array: Array) -> float:
    return float(np.abs(array).max(initial=0))


def _largest_error(got: Array, want: Array, least_scale: float) -> float:
    if _mismatch(got, want):
        return math.inf
    if np.array_equal(got, want):
        return 0.0
    error, values = _errors(got, want)
    return _largest(error) / (max(_largest(values), least_scale) or 1.0)


def _difference(got: Array, want: Array, tolerance: float) -> str | None:
    if (words := _mismatch(got, want)) or np.array_equal(got, want):
        return words
    if want.dtype.kind != "f":
        return f"differs in {np.count_nonzero(got != want)} of {want.size} elements"
    error, largest = map(_largest, _errors(got, want))
    if error <= tolerance * largest + _NEGLIGIBLE:
        return None
    return f"is off by {error:.3g}, where its largest value is {largest:.3g}"


def _spread(got: Array, want: Array) -> Array:
    """Measures of the error, each of which shows a kind of fault that the others hide in noise."""
    error, values = _errors(got, want)
    squares, axes = error**2, set(range(error.ndim))
    whole = math.sqrt(squares.mean())
    # A wrong row, channel or sample.
    slices = [math.sqrt(squares.mean(tuple(axes - {axis})).max()) for axis in sorted(axes)]
    # A wrong offset or scale. Noise nearly cancels in these, so they get a floor.
    along_values = (error * values).mean() / (math.sqrt((values**2).mean()) or 1.0)
    drifts = [max(abs(drift), whole / 4) for drift in (error.mean(), along_values)]
    return np.array([whole, *slices, *drifts])


class _Suspect:
    """A tensor of an output that is past the tolerance."""

    def __init__(self, index: int, place: int, got: Array, want: Array, words: str) -> None:
        self._index, self._place, self._words = index, place, words
        self._got, self._want = got, want
        self._spread = None if _mismatch(got, want) else _spread(got, want)
        self._noise: Array | float = 0.0

    def is_excused_by(self, answer: Sequence[Any]) -> bool:
        arrays = list(_arrays(answer[self._index]))
        if self._place >= len(arrays):
            return False
        nudged, want = arrays[self._place], self._want
        if self._spread is None:
            # Roundings may decide a size, such as the number of boxes that a detector keeps.
            return self._got.shape != want.shape != nudged.shape
        if not _mismatch(nudged, want):
            self._noise = np.maximum(self._noise, _spread(nudged, want))
        return bool(np.all(self._spread <= _MARGIN * self._noise))

    def describe(self) -> str:
        beyond = ", which is more than its roundings explain" if np.any(self._noise) else ""
        return f"output {self._index} {self._words}{beyond}"
