"""Files as read-only arrays.

``mmap.mmap`` would hold a descriptor for each file, and a model may have thousands. It would also
unmap as Python exits, under the feet of threads that are still running regions.
"""

from __future__ import annotations

import os
import sys
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

if sys.platform == "win32":
    from omep.native.platform.windows import files as _system
else:
    from omep.native.platform.posix import files as _system


class FileMapping:
    """It lasts as long as an array over it does."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            self.size = os.fstat(file.fileno()).st_size
            try:
                self.address = _system.map_pages(file.fileno(), self.size)
            except OSError as error:
                error.filename = str(path)
                raise
        weakref.finalize(self, _system.unmap_pages, self.address, self.size).atexit = False
        data = self.address, True
        self.__array_interface__ = {"data": data, "shape": (self.size,), "typestr": "|u1"}

    def release_pages(self) -> None:
        """They no longer count as the process's memory, until they are read again."""
        _system.release_pages(self.address, self.size)


def map_file(path: Path) -> NDArray[np.uint8]:
    return np.asarray(FileMapping(path))


def mapping_of(array: NDArray[Any]) -> FileMapping | None:
    """The mapping that the array is a view of, if it is one."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner if isinstance(owner, FileMapping) else None
