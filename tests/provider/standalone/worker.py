"""Serves the tests in a Python that has only ONNX Runtime. Calls and results are pickles."""

import contextlib
import importlib.util
import os
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import onnxruntime
from onnxruntime.capi import _pybind_state

PROVIDER = "OnnxMlirProvider"


def devices():
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == PROVIDER]


@contextlib.contextmanager
def capturing_log(result):
    usual = os.dup(2)
    with os.fdopen(os.memfd_create("log"), "rb") as log:
        os.dup2(log.fileno(), 2)
        try:
            yield
        except Exception as error:
            result.error = str(error)
        os.dup2(usual, 2)
        os.close(usual)
        log.seek(0)
        result.log = log.read().decode(errors="replace")


def run(model, *feeds, options=None, config=(), threads=2, replaced=(), fallback=False):
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 1, threads
    entries = {"session.intra_op.allow_spinning": "0", **dict(config)}
    for key, value in {
        "session.disable_cpu_ep_fallback": str(int(not fallback)),
        **entries,
    }.items():
        settings.add_session_config_entry(key, value)
    values = {k: onnxruntime.OrtValue.ortvalue_from_numpy(v) for k, v in dict(replaced).items()}
    for name, value in values.items():
        settings.add_initializer(name, value)
    settings.add_provider_for_devices(
        devices(), {"trust_compiled_model": "1"} if options is None else options
    )
    result = SimpleNamespace(error="", outputs=[])
    with capturing_log(result):
        session = onnxruntime.InferenceSession(model, settings, enable_fallback=False)
        result.outputs = [session.run(None, feed) for feed in feeds]
        result.maps = Path("/proc/self/maps").read_text()
    return result


def held():
    """The libraries in memory and the descriptors that the process has, and all its mappings."""
    maps = Path("/proc/self/maps").read_text()
    return maps.count("memfd:omep"), len(list(Path("/proc/self/fd").iterdir())), maps


def judge(info):
    with capturing_log(result := SimpleNamespace()):
        verdict = _pybind_state.get_model_compatibility_for_ep_devices(devices(), info)
        result.verdict = verdict.name
    return result


def register_again():
    onnxruntime.unregister_execution_provider_library(PROVIDER)
    onnxruntime.register_execution_provider_library(PROVIDER, sys.argv[1])


if __name__ == "__main__":
    assert importlib.util.find_spec("omep") is None
    onnxruntime.register_execution_provider_library(PROVIDER, sys.argv[1])
    while sys.stdin.buffer.peek(1):
        name, arguments, keywords = pickle.load(sys.stdin.buffer)
        pickle.dump(globals()[name](*arguments, **keywords), sys.stdout.buffer)
        sys.stdout.flush()
