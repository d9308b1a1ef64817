"""Maps a model's external data.

ONNX Runtime's own view of a weight dies with the session's creation, and its pages cannot be let
go. A mapping of omep's may outlast that, and processes share it.
"""

from __future__ import annotations

import math
from pathlib import Path

from omep.graph.model import Array, TensorType
from omep.native.platform.mappings import map_file


class ExternalData:
    def __init__(self, model_path: str) -> None:
        self._model_path = model_path
        self._files: dict[str, Array] = {}

    def tensor(
        self, declared: TensorType, offset: int, location: str, *, vetted: bool = False
    ) -> Array | None:
        """``None`` on any doubt. A place is ``vetted`` if ONNX Runtime has itself opened it."""
        shape = [size for size in declared.shape or () if isinstance(size, int)]
        if not self._model_path or offset < 0 or tuple(shape) != declared.shape:
            return None
        held, dtype = declared.dtype.array_shape(shape), declared.dtype.numpy
        try:
            data = self._file(location, vetted)[offset:]
            return data[: math.prod(held) * dtype.itemsize].view(dtype).reshape(held)
        except (OSError, TypeError, ValueError):
            return None

    def _file(self, location: str, vetted: bool) -> Array:
        if location not in self._files:
            model = Path(self._model_path)
            path = (model.parent / location).resolve()
            # A hub's cache links both the model and its data into another folder.
            folders = model.parent.resolve(), model.resolve().parent
            inside = any(map(path.is_relative_to, folders)) and not Path(location).is_absolute()
            if not (inside or vetted) or not path.is_file():
                raise ValueError("a model may read only files of its own folder")
            self._files[location] = map_file(path)
        return self._files[location]
