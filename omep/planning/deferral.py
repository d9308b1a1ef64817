"""A graph whose compile is put off, in a form that another process can take up."""

from __future__ import annotations

import io
import pickle
from dataclasses import replace
from typing import Any

import numpy as np

from omep.graph.model import Array, Graph, is_small
from omep.options import Options


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, left_out: list[Array]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._left_out = set(map(id, left_out))

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._left_out:
            return np.zeros, (value.shape, value.dtype)
        return (bytes, (bytes(value),)) if isinstance(value, memoryview) else NotImplemented


def pack_request(graph: Graph, options: Options, depth: int, *, with_weights: bool) -> bytes:
    """Unless they shape the code, weights travel as zeros, which take no memory."""
    weights = [
        array
        for array in graph.constants.values()
        # Whether a list of integers is all zeros does shape code.
        if not (with_weights or is_small(array) or (array.ndim == 1 and array.dtype.kind == "i"))
    ]
    file = io.BytesIO()
    _Pickler(file, weights).dump((graph, replace(options, on_error="fallback"), depth))
    return file.getvalue()


def unpack_request(request: bytes) -> tuple[Graph, Options, int]:
    """Only for what ``pack_request`` made, since unpickling can run anything."""
    graph, options, depth = pickle.loads(request)
    return graph, options, depth
