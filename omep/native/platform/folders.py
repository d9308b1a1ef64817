"""Which folders can be trusted to hold code that the process will run."""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

_LEAST_FREE_BYTES = 16 << 20


def user_id() -> int:
    return os.geteuid()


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


def others_can_write(status: os.stat_result) -> bool:
    if status.st_uid not in (os.geteuid(), 0) or status.st_mode & stat.S_IWOTH:
        return True
    return bool(status.st_mode & stat.S_IWGRP) and not _is_own_group(status.st_gid)


def why_not_loadable(folder: Path) -> str | None:
    """Whoever can write a folder above this one can swap it, unless that one is sticky."""
    for path in (folder, *folder.parents):
        status = path.lstat()
        guarded = status.st_mode & stat.S_ISVTX and status.st_uid in (os.geteuid(), 0)
        if others_can_write(status) and (path == folder or not guarded):
            return f"another user can write to {path}"
    if os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0):
        return "it is mounted noexec"
    return None


def why_not_writable(folder: Path) -> str | None:
    if not os.access(folder, os.W_OK | os.X_OK):
        return "it is read-only"
    disk = os.statvfs(folder)
    if disk.f_blocks and disk.f_bavail * disk.f_frsize < _LEAST_FREE_BYTES:
        return "its disk is full"
    return None


def make_private(folder: Path) -> None:
    """Make the folder and its missing parents, whatever the umask."""
    if not folder.is_dir():
        if folder.parent != folder:
            make_private(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
