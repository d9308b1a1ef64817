"""A double of om_pyrt. It runs the model that onnx-mlir was given, on ONNX Runtime.

With it, tests reach omep's rewrites, stages and guards where there is no onnx-mlir.
"""

from pathlib import Path

from tests.support import ort_session


class InferenceSession:
    def __init__(self, shared_lib_path, tag):
        self._session = ort_session(Path(shared_lib_path).with_name(f"{tag}.onnx"), optimize=False)

    def run(self, inputs):
        names = [info.name for info in self._session.get_inputs()]
        try:
            return self._session.run(None, dict(zip(names, inputs, strict=True)))
        except Exception:
            raise SystemError("a bad input got past the guard") from None
