"""One row's speed and answers, with every engine in the same run."""

import functools
import sys
from dataclasses import asdict, replace

import numpy as np

from benchmarks.engines import open_engine
from benchmarks.models import obtain
from benchmarks.peak import model_multiply_adds, peak_multiply_adds
from omep.analysis.baseline import Baseline
from omep.analysis.timing import race
from omep.options import parse_options

#: One rounding that falls the other way changes all that follows in a quantized model, so equally
#: good engines lie at slightly different distances from the float model.
ROUNDING_MARGIN = 1.1


def _distance(got, want):
    """The root of the mean square difference, relative to that of the values."""
    return float(np.linalg.norm(got[0] - want[0]) / np.linalg.norm(want[0]))


def _judge(row, folder, setup, engines):
    """For each engine, the measures of its error and whether that is allowed."""
    feeds, options = row.feeds(), parse_options(setup.options)
    precision = options.precision
    answers = {name: [np.array(one) for one in e.run(feeds)] for name, e in engines.items()}
    if options.padding == "skip" and "attention_mask" in feeds:
        is_padded = feeds["attention_mask"] == 0
        for got in answers.values():
            got[0][is_padded] = answers["ort"][0][is_padded]
    if row.float_model and precision == "fp32":
        exact = open_engine("ort", obtain(row.float_model, folder), setup).run(feeds)
        errors = {name: _distance(got, exact) for name, got in answers.items()}
        most = ROUNDING_MARGIN * errors["ort"]
        return {name: {"error": error, "right": error <= most} for name, error in errors.items()}
    baseline = Baseline(obtain(row.model, folder), engines["ort"].session, feeds, precision)
    results = {}
    for name, got in answers.items():
        verdict = baseline.judge(got)
        results[name] = {"error": verdict.error, "right": not verdict.difference}
        if precision != "fp32":
            results[name]["cosine"] = verdict.cosine
    return results


def _open_engines(names, path, setup):
    engines = {}
    for name in names:
        try:
            engines[name] = open_engine(name, path, setup)
        except Exception as error:
            if name != "openvino":
                raise
            print(f"OpenVINO cannot open {path.name}: {error}"[:300], file=sys.stderr)
    return engines


@functools.cache
def _work(row, path):
    return model_multiply_adds(path, row.feeds())


def measure_speed(row, folder, setup, engine_names, seconds, with_peak):
    path, feeds = obtain(row.model, folder), row.feeds()
    setup = replace(setup, options=dict(row.options) | setup.options)
    engines = _open_engines(engine_names, path, setup)
    verdicts = _judge(row, folder, setup, engines)
    runs = {name: functools.partial(engine.run, feeds) for name, engine in engines.items()}
    timings = race(runs, seconds, pause=setup.threads > 1)
    results = {}
    for name, timing in timings.items():
        results[name] = {
            "seconds": timing.seconds,
            "speedup": asdict(timing.speedup_over(timings["ort"])),
            **verdicts[name],
            "placement": engines[name].placement,
        }
        # The count does not know ORT's quantized operators.
        if with_peak and (work := _work(row, path)):
            rate = work / timing.seconds
            results[name]["share_of_peak"] = rate / peak_multiply_adds(setup.threads)
    return results
