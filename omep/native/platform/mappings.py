"""Files as read-only arrays.

``mmap.mmap`` would hold a descriptor for each file, and a model may have thousands. It would also
unmap as Python exits, under the feet of threads that are still running regions.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    pages = ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = *pages, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
    libc.munmap.argtypes = pages
    libc.madvise.argtypes = *pages, ctypes.c_int
    return libc


class FileMapping:
    """It lasts as long as an array over it does."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            self.size = os.fstat(file.fileno()).st_size
            self.address: int = _libc().mmap(
                None, self.size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0
            )
        if self.address == -1:
            raise OSError(number := ctypes.get_errno(), os.strerror(number), str(path))
        weakref.finalize(self, _libc().munmap, self.address, self.size).atexit = False
        data = self.address, True
        self.__array_interface__ = {"data": data, "shape": (self.size,), "typestr": "|u1"}

    def release_pages(self) -> None:
        """They no longer count as the process's memory, until they are read again."""
        _libc().madvise(self.address, self.size, mmap.MADV_DONTNEED)


def map_file(path: Path) -> NDArray[np.uint8]:
    return np.asarray(FileMapping(path))


def mapping_of(array: NDArray[Any]) -> FileMapping | None:
    """The mapping that the array is a view of, if it is one."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner if isinstance(owner, FileMapping) else None
