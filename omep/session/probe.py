"""Compiles a small model and checks its answer. As a program, it takes the cache's root."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx.parser

from omep.comparison.measures import relative_error
from omep.errors import OmepError
from omep.native.platform.folders import make_private
from omep.options import PROVIDER_NAME
from omep.session.inference_session import InferenceSession

_MODEL = """<ir_version: 9, opset_import: ["" : 17]>
probe (float[n, 3] x, float[3, 2] w) => (float[n, 2] y) { p = MatMul(x, w) y = Relu(p) }"""


def probe(options: Mapping[str, str], cache_root: Path) -> float:
    """The seconds of the compile. Its cache is empty, so that no old success can answer for it."""
    x = np.array([[1, -2, 3], [4, 5, -6]], np.float32)
    w = np.array([[1, 2], [3, -4], [5, 6]], np.float32)
    # Windows cannot delete the loaded library. Here it is an entry, which is evicted in time.
    make_private(folder := cache_root / "probe")
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as empty:
        strict = {"placement": "all", "on_error": "raise", "exclude_ops": "", "cache_dir": empty}
        providers = [(PROVIDER_NAME, {**options, **strict, "startup": "wait"})]
        model = onnx.parser.parse_model(_MODEL).SerializeToString()
        session = InferenceSession(model, providers=providers)
    report = session.report()
    if report.left_on_ort or not report.regions:
        raise OmepError(f"the probe was not compiled: {report}")
    if not relative_error(session.run(None, {"x": x, "w": w})[0], np.maximum(x @ w, 0)) <= 1e-6:
        raise OmepError("the probe compiled, but its answer is wrong")
    return report.compile_seconds


if __name__ == "__main__":
    try:
        probe({"compiler": "embedded"}, Path(sys.argv[1]))
    except OmepError as error:
        sys.exit(str(error))
