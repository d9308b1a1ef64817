"""Finding the model that a command names, and opening it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime

from omep.analysis import hub
from omep.analysis.model_files import diagnose, external_files
from omep.errors import InputError, OmepError
from omep.options import PROVIDER_NAME
from omep.session.inference_session import InferenceSession


def resolve_model(text: str) -> Path:
    """A file, or the name of one on Hugging Face, which is downloaded once."""
    if text.startswith(hub.PREFIX):
        try:
            return hub.download(text, external_files)
        except InputError:
            raise
        except Exception as error:  # The hub's client raises those of its HTTP library too.
            raise InputError(f"cannot download {text}: {one_line(error)}") from error
    path = Path(text)
    if path.is_dir():
        raise InputError(f"{text} is a folder; name the model's file")
    if not path.is_file():
        raise InputError(f"there is no file {text}")
    return path


def one_line(error: BaseException) -> str:
    """Without ONNX Runtime's prefix, and the places in its source."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    text = re.sub(r"/\S+\.(?:cc|h):\d+ [^(]*\(.*?\)(?: const)? ", "", text)
    return " ".join(text.split()) or type(error).__name__


@dataclass(frozen=True)
class Model:
    path: Path
    #: 0 leaves the number to ONNX Runtime.
    threads: int = 0

    def on_ort(self, settings: Any = None) -> onnxruntime.InferenceSession:
        return self._open(onnxruntime.InferenceSession, settings, "CPUExecutionProvider")

    def on_omep(self, options: Mapping[str, Any], settings: Any = None) -> InferenceSession:
        provider = PROVIDER_NAME, dict(options)
        session: InferenceSession = self._open(InferenceSession, settings, provider)
        return session

    def _open(self, session_class: Any, settings: Any, provider: Any) -> Any:
        settings = settings or onnxruntime.SessionOptions()
        settings.intra_op_num_threads = self.threads
        # An error is raised as well as logged, and the command prints it once.
        settings.log_severity_level = 4
        try:
            return session_class(self.path, settings, [provider], enable_fallback=False)
        except OmepError:
            raise
        except Exception as error:
            if not is_from_ort(error):
                raise
            words = diagnose(self.path) or f"cannot open {self.path}: {one_line(error)}"
            raise InputError(words) from error


def is_from_ort(error: BaseException) -> bool:
    return type(error).__module__.startswith("onnxruntime") or isinstance(error, RuntimeError)
