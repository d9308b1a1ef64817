"""How far one engine's answer is from another's."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

#: A model whose runs on ORT differ by more than this is random.
NOISE = 1e-4
_QUANTISERS = frozenset({"QuantizeLinear", "DynamicQuantizeLinear"})


def default_tolerance(op_types: Iterable[str], precision: str) -> float:
    """For ``relative_error``. In a quantised model, one rounding that falls the other way changes
    all that follows: on MiniLM, ORT differs by 0.06 from itself with its optimisations off."""
    if not _QUANTISERS.isdisjoint(op_types):
        return 0.2
    return 5e-2 if precision == "bf16" else 1e-3


def relative_error(got: Any, want: Any) -> float:
    """The largest difference, over the largest value wanted; for lists, the worst of them.

    It is infinite where types, shapes, texts, NaNs or infinities differ.
    """
    if isinstance(want, dict):
        if not isinstance(got, dict) or got.keys() != want.keys():
            return math.inf
        return relative_error(np.array([got[key] for key in want]), np.array(list(want.values())))
    if isinstance(want, list | tuple):
        if not isinstance(got, list | tuple) or len(got) != len(want):
            return math.inf
        return max(map(relative_error, got, want), default=0.0)
    got, want = np.asarray(got), np.asarray(want)
    if got.shape != want.shape or got.dtype != want.dtype:
        return math.inf
    if want.dtype.kind not in "fiub":
        return 0.0 if np.array_equal(got, want) else math.inf
    if np.array_equal(got, want):
        return 0.0
    finite = np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return math.inf
    got, want = got[finite].astype(np.float64), want[finite].astype(np.float64)
    with np.errstate(all="ignore"):
        difference = float(np.abs(got - want).max(initial=0))
    if math.isnan(difference):
        return math.inf
    return difference / (float(np.abs(want).max(initial=0)) or 1.0)
