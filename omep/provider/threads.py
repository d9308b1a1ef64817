"""Which threads run a region's tasks, and how many there are."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from pathlib import Path
from typing import Any

from omep.provider import abi


@functools.cache
def default_pool_size() -> int:
    """ONNX Runtime makes one thread a physical core. Count those that this process may use."""
    allowed = os.sched_getaffinity(0)
    folder = Path("/sys/devices/system/cpu")
    try:
        cores = {(folder / f"cpu{n}/topology/thread_siblings_list").read_text() for n in allowed}
    except OSError:
        return len(allowed)
    return len(cores)


def torch_openmp() -> Any:
    """The shim's ``openmp`` struct for PyTorch's runtime, or ``None`` if there is none."""
    try:
        # A look-up in a library also searches those that it links.
        library = ctypes.CDLL(sys.modules["torch._C"].__file__)
        functions = library.GOMP_parallel, library.omp_get_max_threads
    except (KeyError, OSError, AttributeError):
        return None
    return abi.array_of(ctypes.c_void_p, [ctypes.cast(f, ctypes.c_void_p) for f in functions])
