"""The system's C libraries, and its loader."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import shutil
import sys
import time
from pathlib import Path

#: A copy may be named to ONNX Runtime a little after it was loaded.
_COPY_SECONDS = 600
_loaded_paths: set[Path] = set()


def load(path: Path, copy_in: Path | None) -> ctypes.CDLL:
    """Load a library, with globals of its own if a copy can be written in ``copy_in``."""
    # The system knows a library by its name, so no name may ever be used again.
    copy = copy_in and copy_in / f".{os.urandom(16).hex()}{path.suffix}"
    if sys.platform == "linux":
        _expose_runtime_libraries()
        return _load_unlinked(path, copy)
    return _load_named(path, copy)


def _load_unlinked(path: Path, copy: Path | None) -> ctypes.CDLL:
    """Truncating a mapped file kills the process, and nobody can truncate a file with no name."""
    if copy:
        with contextlib.suppress(OSError):
            try:
                copy.touch(0o600, exist_ok=False)
                shutil.copyfile(path, copy)
                return ctypes.CDLL(str(copy))
            finally:
                copy.unlink(missing_ok=True)
    return ctypes.CDLL(str(path))


def _load_named(path: Path, copy: Path | None) -> ctypes.CDLL:
    """Windows cannot delete a loaded file, and both it and macOS scan each new one before it
    loads. So only a name that is taken is copied, and a later process deletes the copy."""
    if copy and path in _loaded_paths:
        for old in copy.parent.glob(f".{'?' * 32}{path.suffix}"):
            with contextlib.suppress(OSError):
                if old.stat().st_mtime < time.time() - _COPY_SECONDS:
                    old.unlink()
        path = shutil.copyfile(path, copy)
    _loaded_paths.add(path)
    if sys.platform == "win32":
        from omep.native.platform.windows.folders import ansi_spelling

        path = (ansi_spelling(path.parent) or path.parent) / path.name
    return ctypes.CDLL(str(path))


@functools.cache
def _expose_runtime_libraries() -> None:
    """Compiled code links nothing, and finds these in the process."""
    for name in ("libm.so.6", "libgcc_s.so.1"):
        with contextlib.suppress(OSError):
            ctypes.CDLL(name, ctypes.RTLD_GLOBAL)


def return_freed_memory() -> None:
    """Have malloc give the system what the process has freed."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
