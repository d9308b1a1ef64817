"""Which threads run a region's tasks, and how many there are."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

from omep.provider import abi


def torch_openmp() -> Any:
    """The shim's ``openmp`` struct for PyTorch's runtime, or ``None`` if there is none."""
    try:
        # A look-up in a library also searches those that it links.
        library = ctypes.CDLL(sys.modules["torch._C"].__file__)
        functions = library.GOMP_parallel, library.omp_get_max_threads
    except (KeyError, OSError, AttributeError):
        return None
    return abi.array_of(ctypes.c_void_p, [ctypes.cast(f, ctypes.c_void_p) for f in functions])
