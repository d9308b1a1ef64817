"""Which folders can be trusted to hold code that the process will run."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path

if sys.platform == "win32":
    from omep.native.platform.windows import folders as _system
else:
    from omep.native.platform.posix import folders as _system

_LEAST_FREE_BYTES = 16 << 20

user_id = _system.user_id
temporary_folders = _system.temporary_folders
others_can_write = _system.others_can_write
why_not_loadable = _system.why_not_loadable


def why_not_writable(folder: Path) -> str | None:
    if not _system.can_write(folder):
        return "it is read-only"
    free = _system.free_bytes(folder)
    return "its disk is full" if free is not None and free < _LEAST_FREE_BYTES else None


def make_private(folder: Path) -> None:
    """Make the folder and its missing parents, for this user alone."""
    if not folder.is_dir():
        if folder.parent != folder:
            make_private(folder.parent)
        _system.make_one_private(folder)


def patiently(rename: Callable[[], object]) -> None:
    """On Windows a rename fails for as long as a reader or a virus scanner has a file open."""
    _system.patiently(rename)
