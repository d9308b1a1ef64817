"""Takes the tensors out of any nest of Python objects, and puts others in their place."""

from __future__ import annotations

import io
import pickle
import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

#: Kept by reference: pickle finds these by name, which a local class or a lambda lacks.
_BY_REFERENCE = (type, types.FunctionType, torch.dtype)


@dataclass(frozen=True)
class Skeleton:
    """A nest without its tensors. Equal nests have equal skeletons.

    Pickle does the walking, as it knows objects that torch's pytrees do not, such as dataclasses
    and key-value caches. The bytes never leave this process.
    """

    pickled: bytes
    references: tuple[Any, ...]

    def fill(self, tensors: Sequence[Tensor]) -> Any:
        unpickler = _Filler(io.BytesIO(self.pickled))
        unpickler.objects = [*tensors, *reversed(self.references)]
        return unpickler.load()


def extract_tensors(nest: Any) -> tuple[Skeleton, list[Tensor]]:
    """Symbolic sizes count as tensors. Raises ``TypeError`` if an object cannot be taken apart."""
    file = io.BytesIO()
    pickler = _Extractor(file)
    try:
        pickler.dump(nest)
    except Exception as error:
        raise TypeError(f"an argument or a result cannot be copied: {error}") from error
    return Skeleton(file.getvalue(), tuple(pickler.references)), pickler.tensors


class _Extractor(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []
        self.references: list[Any] = []

    def persistent_id(self, obj: Any) -> int | None:
        if isinstance(obj, Tensor | torch.SymInt):
            self.tensors.append(obj)
            return len(self.tensors) - 1
        if isinstance(obj, _BY_REFERENCE):
            self.references.append(obj)
            return -len(self.references)
        return None


class _Filler(pickle.Unpickler):
    objects: list[Any]

    def persistent_load(self, pid: Any) -> Any:
        return self.objects[pid]
