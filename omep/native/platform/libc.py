"""The system's C libraries."""

from __future__ import annotations

import contextlib
import ctypes
import functools


@functools.cache
def expose_runtime_libraries() -> None:
    """Compiled code links nothing, and finds these in the process."""
    for name in ("libm.so.6", "libgcc_s.so.1"):
        with contextlib.suppress(OSError):
            ctypes.CDLL(name, ctypes.RTLD_GLOBAL)


def return_freed_memory() -> None:
    """Have malloc give the system what the process has freed."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
