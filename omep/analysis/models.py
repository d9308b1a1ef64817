"""Finding the model that a command names, and opening it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime

from omep.analysis import hub
from omep.analysis.model_files import GENAI_CONFIG, GenaiConfig, companions, diagnose
from omep.errors import InputError, OmepError
from omep.options import PROVIDER_NAME
from omep.session.inference_session import InferenceSession


def resolve_model(text: str) -> Path:
    """The ONNX file that the text names. For a folder of onnxruntime-genai, it is the decoder."""
    found = locate(text)
    return found.decoder if isinstance(found, GenaiConfig) else found


def locate(text: str) -> Path | GenaiConfig:
    path = _file(text)
    if path.name != GENAI_CONFIG:
        return path
    config = GenaiConfig.read(path)
    if not config.decoder.is_file():
        raise InputError(f"{path} names the model {config.decoder}, which is missing")
    return config


def _file(text: str) -> Path:
    """One on Hugging Face is downloaded once."""
    if text.startswith(hub.PREFIX):
        try:
            return hub.download(text, companions)
        except InputError:
            raise
        except Exception as error:  # The hub's client raises those of its HTTP library too.
            raise InputError(f"cannot download {text}: {one_line(error)}") from error
    path = Path(text)
    if (path / GENAI_CONFIG).is_file():
        return path / GENAI_CONFIG
    if path.is_dir():
        raise InputError(f"{text} is a folder with no {GENAI_CONFIG}; name the model's file")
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
