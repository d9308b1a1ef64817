"""Locking and mapping open files."""

from __future__ import annotations

import ctypes

from omep.native.platform.windows import api

_AT_ONCE, _EXCLUSIVE = 0x1, 0x2
_LOCK_VIOLATION = 33
_PAGE_READONLY, _FILE_MAP_READ = 0x2, 0x4


def _first_byte() -> tuple[object, ...]:
    """A range of a file, as its length and an OVERLAPPED with its place."""
    return 0, 1, 0, ctypes.create_string_buffer(32)


def lock(descriptor: int, *, shared: bool) -> bool:
    flags = _AT_ONCE | (0 if shared else _EXCLUSIVE)
    file = api.handle_of(descriptor)
    try:
        api.checked("kernel32", "LockFileEx", "i:puuuup", file, flags, *_first_byte())
    except OSError as error:
        if getattr(error, "winerror", None) != _LOCK_VIOLATION:
            raise
        return False
    return True


def unlock(descriptor: int) -> None:
    api.checked("kernel32", "UnlockFileEx", "i:puuup", api.handle_of(descriptor), *_first_byte())


def map_pages(descriptor: int, size: int) -> int:
    whole = api.handle_of(descriptor), None, _PAGE_READONLY, 0, 0, None
    section = api.checked("kernel32", "CreateFileMappingW", "p:ppuuup", *whole)
    try:
        view = section, _FILE_MAP_READ, 0, 0, size
        return int(api.checked("kernel32", "MapViewOfFile", "p:puuuz", *view))
    finally:
        api.close(section)


def unmap_pages(address: int, size: int) -> None:
    api.function("kernel32", "UnmapViewOfFile", "i:p")(address)


def release_pages(address: int, size: int) -> None:
    """Unlocking pages that are not locked takes them out of the working set."""
    api.function("kernel32", "VirtualUnlock", "i:pz")(address, size)
