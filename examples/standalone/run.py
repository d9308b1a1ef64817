"""Runs a compiled model on inputs of ones, where only onnxruntime is installed.

python run.py libomep.so compiled.onnx
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime

PROVIDER = "OnnxMlirProvider"
TYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64}


def open_session(library: Path, model: Path) -> onnxruntime.InferenceSession:
    # ONNX Runtime would look for a relative path beside itself.
    onnxruntime.register_execution_provider_library(PROVIDER, str(library.absolute()))
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == PROVIDER]
    settings = onnxruntime.SessionOptions()
    settings.add_provider_for_devices(devices, {"trust_compiled_model": "1"})
    return onnxruntime.InferenceSession(model, settings)


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit("usage: python run.py LIBRARY MODEL")
    session = open_session(Path(sys.argv[1]), Path(sys.argv[2]))
    # A size that the model leaves open is 2.
    feeds = {
        value.name: np.ones(
            [n if isinstance(n, int) else 2 for n in value.shape], TYPES[value.type]
        )
        for value in session.get_inputs()
    }
    for value, result in zip(session.get_outputs(), session.run(None, feeds), strict=True):
        print(f"{value.name}:", *result.flat[:8])


if __name__ == "__main__":
    main()
