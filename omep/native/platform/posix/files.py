"""Locking and mapping open files."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os


def lock(descriptor: int, *, shared: bool) -> bool:
    import fcntl

    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def unlock(descriptor: int) -> None:
    """Closing is not enough if a fork has copied the descriptor."""
    import fcntl

    fcntl.flock(descriptor, fcntl.LOCK_UN)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    pages = ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = *pages, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
    libc.munmap.argtypes = pages
    libc.madvise.argtypes = *pages, ctypes.c_int
    return libc


def map_pages(descriptor: int, size: int) -> int:
    address: int = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == -1:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return address


def unmap_pages(address: int, size: int) -> None:
    _libc().munmap(address, size)


def release_pages(address: int, size: int) -> None:
    _libc().madvise(address, size, mmap.MADV_DONTNEED)
