"""Loading compiled libraries. None is ever unloaded: ORT may call it after Python has gone."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from pathlib import Path

from omep.errors import CompileError
from omep.hashing import file_digest
from omep.native.platform import libc

_LARGEST_COPY = 16 << 20
_loaded: dict[str, ctypes.CDLL] = {}


def load_library(path: Path, *, in_place: bool = False) -> ctypes.CDLL:
    """Load a library from a folder that only this user can write. Equal ones load once.

    On Linux a small library is loaded from a copy that is then unlinked. A profiler finds its
    symbols only if it is loaded ``in_place``.
    """
    with _load_errors(path):
        key = file_digest(path)
        if key not in _loaded:
            copied = not in_place and path.stat().st_size <= _LARGEST_COPY
            _loaded[key] = _load(path, path.parent if copied else None)
    return _loaded[key]


def load_own_copy(path: Path, folder: Path) -> ctypes.CDLL:
    """Load a library with globals of its own, if a copy of it can be written in the folder."""
    with _load_errors(path):
        return _load(path, folder)


@contextlib.contextmanager
def _load_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CompileError(f"cannot load {path.name}: {error}") from error


def _load(path: Path, copy_in: Path | None) -> ctypes.CDLL:
    return libc.load(path.absolute(), copy_in and copy_in.absolute())
