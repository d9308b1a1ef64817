"""Checks seeds in a worker process, which a stray read may kill, and finds the one to blame."""

import collections
import multiprocessing
import re
import threading
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import onnxruntime

from tools.random_graphs.draft import USUAL
from tools.random_graphs.encoders import generate_encoder
from tools.random_graphs.generate import generate, shrink
from tools.random_graphs.judge import WrongError, expectations, judge

#: Each thread has a worker of its own.
_own = threading.local()


def _silence():
    onnxruntime.set_default_logger_severity(4)


def isolated(function, *arguments):
    """A failure comes back as a ``WrongError``."""
    if getattr(_own, "worker", None) is None:
        _own.worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _silence)
    try:
        return _own.worker.submit(function, *arguments).result()
    except BrokenProcessPool:
        _own.worker = None
        return WrongError("the process died")
    except WrongError as error:
        return error


def _case(seed, setup):
    return (generate_encoder if setup.padding else generate)(seed, setup.opset)


def _expect(cases, setup):
    try:
        expected = [expectations(case, setup.optimize) for case in cases]
    except Exception as error:
        raise WrongError(f"ORT cannot load it: {error}") from None
    if any(isinstance(each.get(USUAL), Exception) for each in expected):
        raise WrongError("ORT rejects the first feed")
    return expected


def _check(cases, setup):
    return judge(cases, _expect(cases, setup), setup)


def _check_seeds(seeds, setup):
    return _check([_case(seed, setup) for seed in seeds], setup)


def _expect_seed(seed, setup):
    _expect([_case(seed, setup)], setup)


def _kind(error):
    return re.sub(r"\d", "", error.args[0])[:22]


def _shrunk(seed, setup, error):
    def fails(smaller):
        found = isolated(_check, [smaller], setup)
        return isinstance(found, WrongError) and _kind(found) == _kind(error)

    case = shrink(isolated(_case, seed, setup), fails)
    return f"{isolated(_check, [case], setup).args[0]}\n{case}"


def run(seeds, setup, shrinks):
    """Together if all goes well, else in parts."""
    found = isolated(_check_seeds, seeds, setup)
    if not isinstance(found, WrongError):
        return found + collections.Counter(graphs=len(seeds))
    if len(seeds) > 1:
        suspects = list(found.args[1:]) or seeds[: len(seeds) // 2]
        parts = suspects, [seed for seed in seeds if seed not in suspects]
        counts = sum((run(part, setup, shrinks) for part in parts), collections.Counter())
        if not counts["wrong graphs"] and not counts["graphs that ORT cannot run"]:
            print(f"seeds {seeds}, only together, {setup}: {found.args[0]}\n", flush=True)
            counts["wrong graphs"] += 1
        return counts
    if isolated(_expect_seed, seeds[0], setup):
        return collections.Counter({"graphs that ORT cannot run": 1})
    words = _shrunk(seeds[0], setup, found) if shrinks else found.args[0]
    print(f"seed {seeds[0]}, {setup}: {words}\n", flush=True)
    return collections.Counter({"graphs": 1, "wrong graphs": 1})
