"""Maps the weights that ONNX Runtime cannot hand over itself."""

from __future__ import annotations

import math
import mmap
from pathlib import Path

import numpy as np

from omep.graph.model import Array, TensorType


class ExternalData:
    def __init__(self, model_path: str) -> None:
        self._model_path = model_path
        self._files: dict[str, mmap.mmap] = {}

    def tensor(self, declared: TensorType, offset: int, location: str) -> Array | None:
        """``None`` on any doubt. The tensor's readers then stay on ONNX Runtime, which judges."""
        shape = [size for size in declared.shape or () if isinstance(size, int)]
        if not self._model_path or offset < 0 or tuple(shape) != declared.shape:
            return None
        try:
            data = self._file(location)
            held = declared.dtype.array_shape(shape)
            return np.frombuffer(data, declared.dtype.numpy, math.prod(held), offset).reshape(held)
        except (OSError, ValueError, OverflowError):
            return None

    def _file(self, location: str) -> mmap.mmap:
        if location not in self._files:
            model = Path(self._model_path)
            path = (model.parent / location).resolve()
            # A hub's cache links both the model and its data into another folder.
            folders = model.parent.resolve(), model.resolve().parent
            inside = any(map(path.is_relative_to, folders)) and not Path(location).is_absolute()
            if not inside or not path.is_file():
                raise ValueError("a model may read only files of its own folder")
            with path.open("rb") as file:
                self._files[location] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return self._files[location]
