"""Runs cases on stock ORT and on the embedded compiler, and compares."""

import collections
import itertools
import random
from dataclasses import dataclass, replace

import numpy as np
import onnxruntime
from onnx import TensorProto

import omep
from omep.comparison.measures import relative_error
from omep.planning.tuning import trial
from tools.random_graphs.case import model_of
from tools.random_graphs.draft import USUAL
from tools.random_graphs.operators import EXCLUDED
from tools.sessions import guard_pages, settings

#: Of the largest value wanted, or of 1 if that is smaller.
TOLERANCE = 1e-4
#: The same for a graph with float16: two units in the last place.
HALF_TOLERANCE = 2e-3
#: Errors for empty tensors that docs/reliability.md lists as differences from ORT.
_KNOWN_ERRORS = ("Reshape: size 0 would copy", "Reshape: -1 is ambiguous", "Concat: sizes on")


class WrongError(Exception):
    """Its arguments are the complaint and, where that is known, the seed to blame."""


@dataclass(frozen=True)
class Setup:
    """What the cases of one model share."""

    opset: int
    optimize: bool
    guard: str
    geometry: str | None
    #: The option. If it is given, the graphs are encoders.
    padding: str | None = None

    @classmethod
    def of(cls, number, encoders=False):
        choose = random.Random(number).choice
        opset, geometry = choose((11, 13, 18, 23, 24)), choose([None] * 6 + ["16x32", "4x32"])
        optimize, guard = choose((True, False)), choose(("end", "end", "start"))
        return cls(
            opset, optimize, guard, geometry, choose(("exact", "skip")) if encoders else None
        )


def _settings(threads, optimize):
    options = settings(threads, optimize)
    # ORT would reuse a buffer for another whose sizes have the same names, and then raise.
    options.enable_mem_reuse = False
    return options


def attempt(session, feed):
    try:
        return session.run(None, feed)
    except Exception as error:
        return error


def expectations(case, optimize):
    """ORT's outputs or its error, for each feed."""
    model = model_of(case).SerializeToString()
    session = onnxruntime.InferenceSession(model, _settings(1, optimize))
    return {feed: attempt(session, case.feed(feed)) for feed in case.feeds}


def _error(got, wanted):
    """Infinite where shapes, types, NaNs, infinities or integers differ."""
    if wanted.dtype.kind != "f":
        return 0.0 if np.array_equal(got, wanted) else np.inf
    return relative_error(got.astype(float), wanted.astype(float), least_scale=1)


def _in_float64(case, feed, like):
    from onnx.reference import ReferenceEvaluator

    def widened(array):
        return array.astype(float) if array is not None and array.dtype.kind == "f" else array

    values = {k: replace(v, arrays=tuple(map(widened, v.arrays))) for k, v in case.values.items()}
    case = replace(case, values=values)
    model = model_of(case)
    for attribute in (a for node in model.graph.node for a in node.attribute):
        if attribute.name == "to" and attribute.i in (TensorProto.FLOAT, TensorProto.FLOAT16):
            attribute.i = TensorProto.DOUBLE
        elif attribute.t.data_type == TensorProto.FLOAT:
            wide = np.frombuffer(attribute.t.raw_data, np.float32).astype(float)
            attribute.t.data_type, attribute.t.raw_data = TensorProto.DOUBLE, wide.tobytes()
    try:
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(model).run(None, case.feed(feed))
            # In the output's own type, a result may overflow.
            return [np.asarray(x).astype(y.dtype) for x, y in zip(results, like, strict=True)]
    except Exception:
        return None


def _is_as_exact(case, feed, ours, theirs, tolerance):
    """For one output, so that an operator which the reference lacks spoils only its own."""
    truth = _in_float64(case, feed, [theirs])
    if truth is None:
        return False
    allowed = 4 * np.nan_to_num(_error(theirs, truth[0]), posinf=0)
    return _error(ours, truth[0]) <= max(tolerance, allowed)


def _gist(error):
    return str(error).partition("Status Message: ")[2].strip()[-200:] or str(error)


def _complaint(got, wanted, tolerance):
    if isinstance(got, Exception) or isinstance(wanted, Exception):
        if isinstance(got, Exception) == isinstance(wanted, Exception):
            return None
        return (
            f"only ORT raises: {_gist(wanted)}"
            if isinstance(got, list)
            else f"only omep raises: {_gist(got)}"
        )
    for index, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        if ours.dtype != theirs.dtype or _error(ours, theirs) > tolerance:
            with np.printoptions(threshold=24, precision=5):
                shown = (f"{array.shape} {array.ravel()}" for array in (ours, theirs))
                return "output {} is {}, not {}".format(index, *shown)
    return None


def verdict(case, feed, got, wanted, setup):
    """How a run agrees with ORT's. Raises ``WrongError`` if it does not."""
    has_halves = any(value.dtype == np.float16 for value in case.values.values())
    tolerance = HALF_TOLERANCE if has_halves else TOLERANCE
    complaint = _complaint(got, wanted, tolerance)
    if complaint is None:
        return "both raise" if isinstance(got, Exception) else "same answer"
    if setup.optimize and not _complaint(got, expectations(case, optimize=False)[feed], tolerance):
        return "as ORT without its optimiser"
    arrays = (case.values[name].arrays[feed] for node in case.nodes for name in node.input if name)
    has_empty = any(array is not None and array.size == 0 for array in arrays)
    if isinstance(got, Exception):
        known = (*_KNOWN_ERRORS * has_empty, "GatherND: batch sizes differ")
        if any(words in str(got) for words in known):
            return "only omep raises, as documented"
    elif isinstance(wanted, Exception):
        if has_empty:
            return "only ORT raises, with an empty tensor"
    elif all(
        _error(ours, theirs) <= tolerance
        or _is_as_exact(case.with_outputs([name]), feed, ours, theirs, tolerance)
        for name, ours, theirs in zip(case.outputs, got, wanted, strict=True)
    ):
        return "settled by float64"
    blamed = [] if isinstance(got, Exception) and feed == USUAL else [case.seed]
    raise WrongError(f"feed {feed}: {complaint}", *blamed)


def _compile(cases, setup):
    options = {"compiler": "embedded", "placement": "all", "on_error": "raise"}
    options |= {"exclude_ops": EXCLUDED, "padding": setup.padding or "exact"}
    providers = [("OnnxMlirProvider", options)]
    model = model_of(*cases).SerializeToString()
    with guard_pages(setup.guard), trial((("geometry", setup.geometry),) if setup.geometry else ()):
        try:
            return omep.InferenceSession(model, _settings(2, setup.optimize), providers)
        except Exception as error:
            raise WrongError(f"no session: {error}") from error


def _run_together(session, cases, feeds):
    """One feed for each case, and each case's share of the outputs."""
    arrays = {
        k: v for case, feed in zip(cases, feeds, strict=True) for k, v in case.feed(feed).items()
    }
    got = attempt(session, arrays)
    if isinstance(got, Exception):
        return [got] * len(cases)
    outputs = iter(got)
    return [[next(outputs) for _ in case.outputs] for case in cases]


def _results(session, cases, expected, feed):
    """An error ends the run of all cases. So one that may raise gets a run of its own, in which
    the others have their first feed, which ORT accepts."""
    accepted = [isinstance(wanted[feed], list) for wanted in expected]
    shared = _run_together(session, cases, [feed if ok else USUAL for ok in accepted])
    for index, got in enumerate(shared):
        if len(cases) == 1 or not accepted[index] or isinstance(got, Exception):
            feeds = [feed if other == index else USUAL for other in range(len(cases))]
            got = _run_together(session, cases, feeds)[index]
        yield got


def _with_padded_rows(case, feed, got, wanted):
    """ORT's values in place of the zeros that ``padding=skip`` may write, and of no others."""
    if isinstance(got, Exception) or isinstance(wanted, Exception):
        return got
    masks = np.broadcast_arrays(*(mask.arrays[feed] for mask in case.masks))
    is_padded = np.any(np.array(masks) != 1, axis=0)
    results = [array.copy() for array in got]
    for ours, theirs in zip(results, wanted, strict=True):
        for axes in itertools.permutations(range(ours.ndim * (ours.shape == theirs.shape)), 2):
            rows, right = (np.moveaxis(array, axes, (0, 1)) for array in (ours, theirs))
            if rows.shape[:2] == is_padded.shape:
                is_zeroed = is_padded & ~rows.any(axis=tuple(range(2, rows.ndim)))
                rows[is_zeroed] = right[is_zeroed]
    return results


def judge(cases, expected, setup):
    """Count the verdicts on all runs, or raise ``WrongError``."""
    session, counts = _compile(cases, setup), collections.Counter()
    report = session.report()
    counts.update({"nodes compiled": report.compiled_nodes, "nodes left": len(report.left_on_ort)})
    padding = {region.details.get("padding") for region in report.regions}
    counts.update(f"graphs with padding {how}" for how in padding & {"skipped", "zeroed"})
    for feed in cases[0].feeds:
        results = _results(session, cases, expected, feed)
        for case, got, wanted in zip(cases, results, expected, strict=True):
            if setup.padding == "skip":
                got = _with_padded_rows(case, feed, got, wanted[feed])
            counts[verdict(case, feed, got, wanted[feed], setup)] += 1
    return counts
