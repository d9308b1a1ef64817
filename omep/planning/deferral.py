"""A graph whose compile is put off, in a form that another process can take up."""

from __future__ import annotations

import functools
import io
import pickle
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from omep.graph.fingerprint import fingerprint
from omep.graph.model import Array, Graph
from omep.native.platform.mappings import map_file, mapping_of
from omep.options import Options

_SMALL_BYTES = 16 << 10


class _RequestPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, zeros: Iterable[Array]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._zeros = set(map(id, zeros))

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._zeros:
            return np.zeros, (value.shape, value.dtype)
        if isinstance(value, np.ndarray) and (mapping := mapping_of(value)):
            offset = value.ctypes.data - mapping.address
            return _in_file, (mapping.path, offset, value.shape, value.dtype)
        return (bytes, (bytes(value),)) if isinstance(value, memoryview) else NotImplemented


_map_once = functools.cache(map_file)


def _in_file(path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    return np.ndarray(shape, dtype, _map_once(path), offset)


def pack_request(graph: Graph, options: Options, depth: int, *, with_weights: bool) -> bytes:
    """Weights in files travel as their places, and others as zeros unless that changes the code."""
    zeros = {
        name: np.zeros(array.shape, array.dtype)
        for name, array in graph.constants.items()
        if not (with_weights or array.nbytes < _SMALL_BYTES or mapping_of(array))
    }
    blank = replace(graph, constants={**graph.constants, **zeros})
    if zeros and fingerprint(blank).key == fingerprint(graph).key:
        graph = blank
    file = io.BytesIO()
    _RequestPickler(file, zeros.values()).dump(
        (graph, replace(options, on_error="fallback"), depth)
    )
    return file.getvalue()


def unpack_request(request: bytes) -> tuple[Graph, Options, int]:
    """Only for what ``pack_request`` made, since unpickling can run anything."""
    graph, options, depth = pickle.loads(request)
    return graph, options, depth
