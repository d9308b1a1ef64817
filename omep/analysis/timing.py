"""Timing engines against each other on a machine whose speed drifts."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

#: An engine's idle threads spin for tens of milliseconds, and would slow the next engine's block.
_PAUSE_SECONDS = 0.1
_LEAST_ROUNDS = 3
_AIMED_ROUNDS = 7
_LONG_RUN_SECONDS = 0.05


@dataclass(frozen=True)
class Speedup:
    """The median of the rounds' ratios, and their quartiles."""

    ratio: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.ratio:.2f}× ({self.low:.2f}–{self.high:.2f})"


@dataclass(frozen=True)
class Timing:
    #: The median time of a run, in each round.
    rounds: tuple[float, ...]

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)

    def speedup_over(self, peer: Timing) -> Speedup:
        ratios = [theirs / ours for theirs, ours in zip(peer.rounds, self.rounds, strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
        return Speedup(middle, low, high)


def race(
    engines: Mapping[str, Callable[[], object]], seconds: float, *, pause: bool = True
) -> dict[str, Timing]:
    """Give each engine about ``seconds``, in short blocks that take turns."""
    rounds: dict[str, list[float]] = {name: [] for name in engines}
    order = list(engines)
    for run in engines.values():
        run()
    deadline = time.perf_counter() + seconds * len(order)
    while len(rounds[order[0]]) < _LEAST_ROUNDS or time.perf_counter() < deadline:
        for name in order:
            if pause:
                time.sleep(_PAUSE_SECONDS)
                deadline += _PAUSE_SECONDS
            rounds[name].append(_block(engines[name], min(seconds / _AIMED_ROUNDS, 0.5)))
        order.append(order.pop(0))
    return {name: Timing(tuple(times)) for name, times in rounds.items()}


def _block(run: Callable[[], object], seconds: float) -> float:
    times: list[float] = []
    collecting = gc.isenabled()
    gc.disable()
    try:
        now = time.perf_counter()
        end = now + seconds
        # A short first run finds cold caches and sleeping threads, so it does not count.
        while not times or now < end or (len(times) == 1 and times[0] < _LONG_RUN_SECONDS):
            started = time.perf_counter()
            run()
            now = time.perf_counter()
            times.append(now - started)
    finally:
        if collecting:
            gc.enable()
    return statistics.median(times[1:] or times)


def format_time(seconds: float) -> str:
    unit, scale = ("s", 1.0) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    value = seconds * scale
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"
