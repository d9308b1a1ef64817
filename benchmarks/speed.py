"""One row's speed and answers, with every engine in the same run."""

import functools
from dataclasses import asdict

import numpy as np

from benchmarks.engines import open_engine
from benchmarks.models import obtain
from benchmarks.peak import model_multiply_adds, peak_multiply_adds
from omep.analysis.timing import race
from omep.comparison.measures import relative_error

TOLERANCE = {"fp32": 1e-3, "bf16": 5e-2}
#: One rounding that falls the other way changes all that follows in a quantised model, so equally
#: good engines lie at slightly different distances from the float model.
QUANTISED_MARGIN = 1.1


def _distance(got, want):
    """The root of the mean square difference, relative to that of the values."""
    return float(np.linalg.norm(got[0] - want[0]) / np.linalg.norm(want[0]))


def _judge(row, folder, setup, answers):
    """Each engine's error, and the most that is allowed."""
    if row.float_model is None:
        errors = {name: relative_error(got, answers["ort"]) for name, got in answers.items()}
        return errors, TOLERANCE[setup.options.get("precision", "fp32")]
    exact = open_engine("ort", obtain(row.float_model, folder), setup).run(row.feeds())
    errors = {name: _distance(got, exact) for name, got in answers.items()}
    return errors, QUANTISED_MARGIN * errors["ort"]


@functools.cache
def _work(row, path):
    return model_multiply_adds(path, row.feeds())


def measure_speed(row, folder, setup, engine_names, seconds, with_peak):
    path, feeds = obtain(row.model, folder), row.feeds()
    engines = {name: open_engine(name, path, setup) for name in engine_names}
    answers = {name: [np.array(one) for one in e.run(feeds)] for name, e in engines.items()}
    errors, allowed = _judge(row, folder, setup, answers)
    runs = {name: functools.partial(engine.run, feeds) for name, engine in engines.items()}
    timings = race(runs, seconds, pause=setup.threads > 1)
    results = {}
    for name, timing in timings.items():
        results[name] = {
            "seconds": timing.seconds,
            "speedup": asdict(timing.speedup_over(timings["ort"])),
            "error": errors[name],
            "right": errors[name] <= allowed,
            "placement": engines[name].placement,
        }
        if with_peak:
            rate = _work(row, path) / timing.seconds
            results[name]["share_of_peak"] = rate / peak_multiply_adds(setup.threads)
    return results
