"""Loading compiled libraries. None is ever unloaded: ORT may call it after Python has gone."""

from __future__ import annotations

import ctypes
import shutil
import tempfile
from pathlib import Path

from omep.errors import CompileError
from omep.hashing import file_digest
from omep.native.platform.libc import expose_runtime_libraries

_LARGEST_COPY = 16 << 20
_loaded: dict[str, ctypes.CDLL] = {}


def load_library(path: Path, *, in_place: bool = False) -> ctypes.CDLL:
    """Load a library from a folder that only this user can write. Equal ones load once.

    Truncating a mapped file kills the process, so a small library is loaded from a copy that is
    then unlinked. A profiler finds its symbols only if it is loaded ``in_place``.
    """
    expose_runtime_libraries()
    try:
        key = file_digest(path)
        if key not in _loaded:
            copy = (
                None if in_place or path.stat().st_size > _LARGEST_COPY else _load_copy(path, key)
            )
            _loaded[key] = copy or ctypes.CDLL(str(path.absolute()))
    except OSError as error:
        raise CompileError(f"cannot load {path.name}: {error}") from error
    return _loaded[key]


def _load_copy(path: Path, key: str) -> ctypes.CDLL | None:
    try:
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{key}-", suffix=".so") as copy:
            shutil.copyfile(path, copy.name)
            return ctypes.CDLL(copy.name)
    except OSError:
        return None
