"""Folders on Linux and macOS, where owners and modes say who may write."""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path


def user_id() -> str:
    return str(os.geteuid())


def temporary_folders() -> Iterator[Path]:
    """Those that all users share, the usual one first."""
    with contextlib.suppress(FileNotFoundError):
        yield Path(tempfile.gettempdir())
    yield from (path for path in (Path("/var/tmp"), Path("/dev/shm")) if path.is_dir())


def _is_own_group(gid: int) -> bool:
    """Many systems give each user a group of one, and make folders writable by it."""
    import grp
    import pwd

    try:
        user, group = pwd.getpwuid(os.geteuid()).pw_name, grp.getgrgid(gid)
    except KeyError:
        return False
    return group.gr_name == user and set(group.gr_mem) <= {user}


def others_can_write(path: Path) -> bool:
    status = path.lstat()
    if status.st_uid not in (os.geteuid(), 0) or status.st_mode & stat.S_IWOTH:
        return True
    return bool(status.st_mode & stat.S_IWGRP) and not _is_own_group(status.st_gid)


def why_not_loadable(folder: Path) -> str | None:
    """Whoever can write a folder above this one can swap it, unless that one is sticky."""
    for path in (folder, *folder.parents):
        status = path.lstat()
        guarded = status.st_mode & stat.S_ISVTX and status.st_uid in (os.geteuid(), 0)
        if others_can_write(path) and (path == folder or not guarded):
            return f"another user can write to {path}"
    if os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0):
        return "it is mounted noexec"
    return None


def can_write(folder: Path) -> bool:
    return os.access(folder, os.W_OK | os.X_OK)


def free_bytes(folder: Path) -> int | None:
    """``None`` on a file system that does not say."""
    disk = os.statvfs(folder)
    return disk.f_bavail * disk.f_frsize if disk.f_blocks else None


def make_one_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)


def patiently(rename: Callable[[], object]) -> None:
    rename()
