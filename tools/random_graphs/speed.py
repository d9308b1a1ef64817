"""Times random graphs beside stock ORT, with omep's default options."""

import collections
import contextlib
import statistics
import sys
from dataclasses import dataclass

import numpy as np
import onnxruntime

import omep
from omep.analysis.timing import race
from tools.random_graphs.campaign import isolated
from tools.random_graphs.case import model_of
from tools.random_graphs.draft import USUAL
from tools.random_graphs.generate import generate, shrink
from tools.random_graphs.judge import Setup, WrongError, attempt, expectations, verdict
from tools.random_graphs.large import LargeDraft
from tools.sessions import settings

#: A graph loses if it is slower than this share of ORT's speed, and by more than so many seconds.
LEAST_RATIO, MARGIN = 0.97, 2e-6
#: For each engine: in the first trial of a graph, and in each repeat of a loss.
_SECONDS = 0.015, 0.04, 0.04, 0.08


@dataclass(frozen=True)
class Trial:
    """ORT's seconds for a run, and how many times as fast omep is."""

    seconds: float
    ratio: float

    @property
    def is_loss(self):
        return self.ratio < LEAST_RATIO and self.seconds / self.ratio - self.seconds > MARGIN

    def __str__(self):
        ours = self.seconds / self.ratio
        return f"{self.ratio:.2f}×, {ours * 1e6:.1f} µs against ORT's {self.seconds * 1e6:.1f}"


def _sessions(model, threads):
    providers = [("OnnxMlirProvider", {"compiler": "embedded", "on_error": "raise"})]
    try:
        theirs = onnxruntime.InferenceSession(model, settings(threads, spins=True))
        return theirs, omep.InferenceSession(model, settings(threads, spins=True), providers)
    except Exception as error:
        raise WrongError(f"no session: {error}") from error


def _trial(sessions, feed, seconds):
    engines = {name: lambda s=session: s.run(None, feed) for name, session in enumerate(sessions)}
    theirs, ours = race(engines, seconds, pause=False).values()
    return Trial(theirs.seconds, ours.speedup_over(theirs).ratio)


def measure(case, threads):
    """``None`` if all stays on ORT. A loss counts only if it repeats, each time in new sessions."""
    model, feed = model_of(case).SerializeToString(), case.feed(USUAL)
    trials = []
    for seconds in _SECONDS:
        sessions = _sessions(model, threads)
        if not sessions[1].report().regions:
            return None
        if not trials:
            wanted, got = (attempt(session, feed) for session in sessions)
            if isinstance(wanted, Exception):
                raise WrongError(f"ORT raises: {wanted}")
            verdict(case, USUAL, got, wanted, Setup(case.opset, True, "", None))
        trials.append(_trial(sessions, feed, seconds))
        if not trials[-1].is_loss:
            return trials[-1]
    return sorted(trials, key=lambda trial: trial.ratio)[len(trials) // 2]


def _loses(case, threads):
    trial = measure(case, threads)
    return trial is not None and trial.is_loss


def _case(seed):
    return generate(seed, Setup.of(seed).opset, LargeDraft)


def _ort_runs(seed):
    try:
        return isinstance(expectations(_case(seed), optimize=True)[USUAL], list)
    except Exception:
        return False


def _check(seed, threads, shrinks):
    """The trial, and for a loss the words that describe it."""
    case = _case(seed)
    trial = measure(case, threads)
    if trial is None or not trial.is_loss:
        return trial, ""
    if not shrinks:
        return trial, f"{trial}\n{case}"
    small = shrink(case, lambda smaller: _loses(smaller, threads))
    return trial, f"{trial}; shrunk, {measure(small, threads)}\n{small}"


def _outcome(seed, threads, shrinks):
    """What became of a graph, its trial if it had one, and what there is to print."""
    found = isolated(_check, seed, threads, shrinks)
    if isinstance(found, WrongError):
        is_ours = isolated(_ort_runs, seed) is True
        return ("wrong", None, found.args[0]) if is_ours else ("that ORT cannot run", None, "")
    trial, words = found
    return "left on ORT" if trial is None else "lost" if trial.is_loss else "kept up", trial, words


def run(seeds, threads, shrinks):
    """Print each loss, and at the end or after Ctrl-C the spread. Return whether all was well."""
    ratios, counts = [], collections.Counter({"lost": 0, "wrong": 0})
    with contextlib.suppress(KeyboardInterrupt):
        for seed in seeds:
            outcome, trial, words = _outcome(seed, threads, shrinks)
            counts[outcome] += 1
            ratios += [trial.ratio] if trial else []
            if words:
                print(f"seed {seed}: {words}\n", flush=True)
            print(f"{counts.total()} graphs", end="\r", file=sys.stderr, flush=True)
    for outcome, count in sorted(counts.items()):
        print(f"{count:7} graphs {outcome}")
    if ratios:
        shares = (0, 1, 5, 25, 50, 75, 95, 100)
        spread = zip(shares, np.percentile(ratios, shares), strict=True)
        print("percentiles of the speedup:", ", ".join(f"{n}: {r:.2f}×" for n, r in spread))
        print(f"geometric mean: {statistics.geometric_mean(ratios):.2f}×")
    return not counts["lost"] and not counts["wrong"]
