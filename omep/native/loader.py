"""Loading compiled libraries. None is ever unloaded: ORT may call it after Python has gone."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import shutil
import tempfile
from pathlib import Path

from omep.errors import CompileError
from omep.hashing import file_digest

_LARGEST_COPY = 16 << 20
_loaded: dict[str, ctypes.CDLL] = {}


@functools.cache
def _expose_runtime_libraries() -> None:
    for name in ("libm.so.6", "libgcc_s.so.1"):
        with contextlib.suppress(OSError):
            ctypes.CDLL(name, ctypes.RTLD_GLOBAL)


def load_library(path: Path, *, in_place: bool = False) -> ctypes.CDLL:
    """Load a library from a folder that only this user can write. Equal ones load once.

    Truncating a mapped file kills the process, so a small library is loaded from a copy that is
    then unlinked. A profiler finds its symbols only if it is loaded ``in_place``.
    """
    _expose_runtime_libraries()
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
