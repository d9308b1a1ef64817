"""Shared and exclusive locks on files, which the kernel drops when their holder dies.

A warm start takes several, and importing ``filelock`` would slow it by a tenth.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from omep.native.platform.folders import make_private

if sys.platform == "win32":
    from omep.native.platform.windows.files import lock, unlock
else:
    from omep.native.platform.posix.files import lock, unlock


@contextlib.contextmanager
def try_lock(path: Path, *, shared: bool) -> Iterator[bool]:
    """Hold the lock for the block, unless another has it. Yields whether it is held."""
    while True:
        try:
            make_private(path.parent)
            file = path.open("a+b")
        except FileNotFoundError:
            continue
        with file:
            if not lock(file.fileno(), shared=shared):
                break
            try:
                if _is_at(file.fileno(), path):
                    yield True
                    return
            finally:
                unlock(file.fileno())
    yield False


def _is_at(descriptor: int, path: Path) -> bool:
    """The file may have been removed between the open and the lock, though not on Windows."""
    try:
        return sys.platform == "win32" or os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def move_unless_locked(path: Path, to: Path) -> bool:
    """Rename the folder of a lock, unless somebody holds that lock."""
    with try_lock(path, shared=False) as held:
        if held and sys.platform != "win32":
            path.parent.rename(to)
    # Windows renames no folder with an open file in it: not this lock, nor a later user's.
    if held and sys.platform == "win32":
        path.parent.rename(to)
    return held
