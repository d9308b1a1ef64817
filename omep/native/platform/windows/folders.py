"""Folders on Windows, where access lists say who may write."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from omep.native.platform.windows import access, api

_DELETE = 0x10000
#: Deleting what a folder holds, changing its access list or its owner, and GENERIC_ALL.
_SWAPPING = 0x40 | 0x40000 | 0x80000 | 0x10000000
#: Also writing, appending and GENERIC_WRITE.
_WRITING = _SWAPPING | _DELETE | 0x2 | 0x4 | 0x40000000
#: A junction and a symbolic link.
_LINK_TAGS = (0xA0000003, 0xA000000C)
_PATIENCE_SECONDS = 3
_LONGEST_PATH = 260


def user_id() -> str:
    """Short, for a path may have only 260 characters."""
    return hashlib.sha256(access.user().encode()).hexdigest()[:8]


def temporary_folders() -> Iterator[Path]:
    with contextlib.suppress(FileNotFoundError):
        yield Path(tempfile.gettempdir())
    if shared := os.environ.get("PROGRAMDATA"):
        yield Path(shared)


def ansi_spelling(folder: Path) -> Path | None:
    """ONNX Runtime registers a library only by a path in the system's ANSI code page."""
    short = ctypes.create_unicode_buffer(_LONGEST_PATH)
    api.function("kernel32", "GetShortPathNameW", "u:wpu")(str(folder), short, len(short))
    for spelling in filter(None, (str(folder), short.value)):
        with contextlib.suppress(UnicodeError):
            spelling.encode("mbcs")
            return Path(spelling)
    return None


def others_can_write(path: Path) -> bool:
    if getattr(path.lstat(), "st_reparse_tag", 0) in _LINK_TAGS:
        return True
    return bool(access.rights_of_others(path) & _WRITING)


def why_not_loadable(folder: Path) -> str | None:
    """A folder above this one may take new files, as ``C:\\`` does, but none may be swapped."""
    if others_can_write(folder):
        return f"another user can write to {folder}"
    if ansi_spelling(folder) is None:
        return "ONNX Runtime cannot spell its name"
    for path in folder.parents:
        # A service may pass through folders whose access lists it cannot read.
        with contextlib.suppress(PermissionError):
            if access.rights_of_others(path) & (_SWAPPING | (_DELETE if path.name else 0)):
                return f"another user can write to {path}"
    return None


def can_write(folder: Path) -> bool:
    """``os.access`` does not read access lists."""
    try:
        os.close(os.open(folder / "probe.lock", os.O_RDWR | os.O_CREAT))
    except PermissionError:
        return False
    return True


def free_bytes(folder: Path) -> int | None:
    return shutil.disk_usage(folder).free


def make_one_private(folder: Path) -> None:
    """It inherits nothing, and all that is put in it is as private."""
    rules = "".join(f"(A;OICI;FA;;;{who})" for who in (access.user(), "SY", "BA"))
    try:
        access.make_folder(folder, f"D:P{rules}")
    except FileExistsError:
        if not folder.is_dir():
            raise


def patiently(rename: Callable[[], object]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            rename()
            return
        time.sleep(0.02)
    rename()
