"""A session travels as what it was made from, and is made again where it arrives."""

from __future__ import annotations

import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime

_SETTINGS = (
    "enable_cpu_mem_arena",
    "enable_mem_pattern",
    "enable_mem_reuse",
    "enable_profiling",
    "execution_mode",
    "execution_order",
    "graph_optimization_level",
    "inter_op_num_threads",
    "intra_op_num_threads",
    "log_severity_level",
    "log_verbosity_level",
    "logid",
    "profile_file_prefix",
    "use_deterministic_compute",
    "use_per_session_threads",
)
#: Copies of a session must not all write its files again.
_UNCOPIED_CONFIG = ("ep.context_enable", "ep.onnxmlirprovider.")


@dataclass(frozen=True)
class ModelFile:
    """A model's file as it was when a session read it."""

    path: str
    stamp: tuple[int, int] | None

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> ModelFile:
        try:
            status = Path(path).stat()
        except (OSError, ValueError):
            return cls(os.fspath(path), None)
        return cls(str(Path(path).absolute()), (status.st_size, status.st_mtime_ns))

    def read(self) -> bytes:
        if self.stamp is None or ModelFile.at(self.path) != self:
            raise pickle.PicklingError(f"{self.path} has changed or gone since the session read it")
        return Path(self.path).read_bytes()


def save_model(model: ModelFile | bytes) -> dict[str, Any]:
    if isinstance(model, bytes):
        return {"path": None, "bytes": model}
    return {"path": model.path, "bytes": model.read()}


def restore_model(saved: dict[str, Any]) -> str | bytes:
    """The path if the same file is there, for its external data lies beside it."""
    path, data = saved["path"], saved["bytes"]
    try:
        same = path is not None and Path(path).read_bytes() == data
    except OSError:
        same = False
    model: str | bytes = path if same else data
    return model


def save_settings(settings: Any, config: dict[str, str]) -> dict[str, Any]:
    values = {name: getattr(settings, name) for name in _SETTINGS if hasattr(settings, name)}
    return {
        "values": {name: getattr(value, "value", value) for name, value in values.items()},
        "config": {k: v for k, v in config.items() if not k.startswith(_UNCOPIED_CONFIG)},
    }


def restore_settings(saved: dict[str, Any]) -> Any:
    settings = onnxruntime.SessionOptions()
    for name, value in saved["values"].items():
        if hasattr(settings, name):
            setattr(settings, name, type(getattr(settings, name))(value))
    for key, value in saved["config"].items():
        settings.add_session_config_entry(key, value)
    return settings
