"""The engines under test. Each opens a model and returns a function from feeds to outputs."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import onnxruntime

TITLES = {"ort": "ONNX Runtime", "omep": "omep", "openvino": "OpenVINO", "llama.cpp": "llama.cpp"}


@dataclass(frozen=True)
class Engine:
    run: Callable
    #: For omep: which compiler ran, and on how much of the model.
    placement: str = ""
    #: For ORT: its session, whose answers the others must give.
    session: object = None


@dataclass(frozen=True)
class EngineSetup:
    threads: int
    #: omep's provider options.
    options: dict
    arena: bool = True

    def session_options(self):
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = self.threads
        settings.enable_cpu_mem_arena = self.arena
        settings.log_severity_level = 3
        return settings


def _ort(path, setup):
    session = onnxruntime.InferenceSession(path, setup.session_options(), ["CPUExecutionProvider"])
    return Engine(lambda feeds: session.run(None, feeds), session=session)


def _omep(path, setup):
    import omep

    providers = [("OnnxMlirProvider", {"on_error": "raise", **setup.options})]
    session = omep.InferenceSession(path, setup.session_options(), providers)
    report = session.report()
    return Engine(
        lambda feeds: session.run(None, feeds), " ".join([report.summary(), *report.notes])
    )


def _openvino(path, setup):
    sys.modules["openvino_telemetry"] = None
    import openvino

    config = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": setup.threads,
        "PERFORMANCE_HINT": "LATENCY",
        # Else it uses one thread where two virtual cores are one real core.
        "ENABLE_HYPER_THREADING": True,
    }
    core = openvino.Core()
    request = core.compile_model(core.read_model(path), "CPU", config).create_infer_request()
    return Engine(lambda feeds: request.infer(feeds, share_outputs=True).to_tuple())


def open_engine(name, path, setup):
    return {"ort": _ort, "omep": _omep, "openvino": _openvino}[name](str(path), setup)
