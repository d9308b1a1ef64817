"""Finding the model that a command names, and opening it."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from google.protobuf.message import DecodeError

from omep.comparison.rounding import graphs_in
from omep.errors import InputError, OmepError
from omep.options import PROVIDER_NAME
from omep.session.inference_session import InferenceSession

_HUB_PREFIX = "hf:"
_NOT_A_MODEL = ("INVALID_PROTOBUF", "does not have a graph", "No graph was found")


def resolve_model(text: str) -> Path:
    """A file, or ``hf:OWNER/REPOSITORY/PATH``, which is downloaded once."""
    if text.startswith(_HUB_PREFIX):
        return _download(text)
    path = Path(text)
    if path.is_dir():
        raise InputError(f"{text} is a folder; name the model's file")
    if not path.is_file():
        raise InputError(f"there is no file {text}")
    return path


def _download(text: str) -> Path:
    from huggingface_hub import hf_hub_download

    parts = text.removeprefix(_HUB_PREFIX).strip("/").split("/", 2)
    if len(parts) < 3:
        example = "hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
        raise InputError(f"{text} names no file: write hf:OWNER/REPOSITORY/PATH, as in {example}")
    repository, name = "/".join(parts[:2]), parts[2]
    try:
        path = Path(hf_hub_download(repository, name))
        for location in sorted(set(external_files(path))):
            hf_hub_download(repository, posixpath.join(posixpath.dirname(name), location))
    except Exception as error:  # The hub's client raises those of its HTTP library too.
        raise InputError(f"cannot download {text}: {one_line(error)}") from error
    return path


def read_model(path: Path) -> onnx.ModelProto:
    """The model without its external data; an empty one if the file is of another format."""
    try:
        return onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        return onnx.ModelProto()


def external_files(path: Path) -> Iterator[str]:
    for graph in graphs_in(read_model(path)):
        for tensor in graph.initializer:
            yield from (entry.value for entry in tensor.external_data if entry.key == "location")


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
            if any(words in str(error) for words in _NOT_A_MODEL):
                raise InputError(f"{self.path} is not an ONNX model") from error
            raise InputError(f"cannot open {self.path}: {one_line(error)}") from error


def is_from_ort(error: BaseException) -> bool:
    return type(error).__module__.startswith("onnxruntime") or isinstance(error, RuntimeError)
