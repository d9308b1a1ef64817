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
    """ONNX Runtime makes one thread a physical core, whatever the process's affinity."""
    siblings = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/topology/thread_siblings_list")
    try:
        cores = len({path.read_text() for path in siblings})
    except OSError:
        cores = 0
    return cores or os.cpu_count() or 1


def torch_openmp() -> Any:
    """The shim's ``openmp`` struct for PyTorch's runtime, or ``None`` if there is none."""
    try:
        # A look-up in a library also searches those that it links.
        library = ctypes.CDLL(sys.modules["torch._C"].__file__)
        functions = library.GOMP_parallel, library.omp_get_max_threads
    except (KeyError, OSError, AttributeError):
        return None
    return abi.array_of(ctypes.c_void_p, [ctypes.cast(f, ctypes.c_void_p) for f in functions])
