"""Shared and exclusive locks on files, which the kernel drops when their holder dies.

A warm start takes several, and importing ``filelock`` would slow it by a tenth.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from omep.native.platform.folders import make_private


@contextlib.contextmanager
def try_lock(path: Path, *, shared: bool) -> Iterator[bool]:
    """Hold the lock for the block, unless another has it. Yields whether it is held."""
    import fcntl

    while True:
        try:
            make_private(path.parent)
            file = path.open("a+b")
        except FileNotFoundError:
            continue
        with file:
            try:
                fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
                # The file may have been removed between the open and the lock.
                if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    continue
            except FileNotFoundError:
                continue
            except BlockingIOError:
                break
            try:
                yield True
            finally:
                # Closing is not enough if a fork has copied the descriptor.
                fcntl.flock(file, fcntl.LOCK_UN)
            return
    yield False
