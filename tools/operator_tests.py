"""Runs ONNX's own operator tests on the embedded compiler: `python -m tools.operator_tests`.

A test counts only if stock ONNX Runtime passes it. It is *compiled* if no node stays on ORT,
*declined* if some do, and *wrong* if the answer misses the test's own tolerance or the run fails.
"""

import argparse
import collections
import re
import sys
import warnings

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import omep
from tools.sessions import guard_pages, settings


def load_cases(pattern=""):
    with warnings.catch_warnings():
        # The cases overflow and divide by zero on purpose while they compute what to expect.
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        return [case for case in collect_testcases(None) if re.search(pattern, case.name)]


def _plain(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _assert_close(got, wanted, case):
    if isinstance(wanted, list | tuple):
        assert len(got) == len(wanted)
        for pair in zip(got, wanted, strict=True):
            _assert_close(*pair, case)
        return
    wanted = _plain(wanted)
    if wanted is None or wanted.dtype.kind in "OUS":
        np.testing.assert_array_equal(got, wanted)
    else:
        np.testing.assert_allclose(got, wanted, case.rtol, case.atol, strict=True)


def _check(session, case):
    names = [value.name for value in case.model.graph.input]
    for inputs, outputs in case.data_sets:
        feed = dict(zip(names, map(_plain, inputs), strict=False))
        _assert_close(session.run(None, feed), outputs, case)


def judge(case):
    """The verdict, and what there is to say about it."""
    model = case.model.SerializeToString()
    try:
        _check(onnxruntime.InferenceSession(model, settings(), ["CPUExecutionProvider"]), case)
    except Exception:
        return "not passed by ORT", ""
    options = {"compiler": "embedded", "placement": "all", "on_error": "raise"}
    try:
        session = omep.InferenceSession(model, settings(), [("OnnxMlirProvider", options)])
        _check(session, case)
    except Exception as error:
        return "wrong", str(error).strip()[:600]
    report = session.report()
    if report.left_on_ort:
        return "declined", "; ".join({f"{n.op_type}: {n.reason}" for n in report.left_on_ort})
    return ("compiled", "") if report.regions else ("declined", "ORT folded every node")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only tests whose names match")
    parser.add_argument("--reasons", action="store_true", help="say why tests were declined")
    arguments = parser.parse_args()
    onnxruntime.set_default_logger_severity(4)
    verdicts, reasons = collections.Counter(), collections.Counter()
    with guard_pages("end"):
        for case in load_cases(arguments.pattern):
            verdict, words = judge(case)
            verdicts[verdict] += 1
            if verdict == "wrong":
                print(f"{case.name}: {words}\n", flush=True)
            elif verdict == "declined":
                reasons[words] += 1
    for words, count in reasons.most_common() if arguments.reasons else ():
        print(f"{count:5} {words}")
    print(f"onnx {onnx.__version__}, onnxruntime {onnxruntime.__version__}")
    for verdict in ("compiled", "declined", "wrong", "not passed by ORT"):
        print(f"{verdicts[verdict]:5} {verdict}")
    return int(verdicts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
