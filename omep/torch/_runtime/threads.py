"""Stops torch's idle threads from spinning while ONNX Runtime's own pool works."""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Argument = TypeVar("Argument")
Result = TypeVar("Result")

_OMP_PAUSE_SOFT = 1
#: Torch starts its threads again when it next needs them, which a shorter run would not repay.
_LONG_RUN_SECONDS = 250e-6


def clear_of_torchs_threads(run: Callable[[Argument], Result]) -> Callable[[Argument], Result]:
    pause = _openmp_pause()
    if pause is None:
        return run
    was_long = False

    def call(argument: Argument) -> Result:
        nonlocal was_long
        if was_long:
            pause(_OMP_PAUSE_SOFT)
        start = time.perf_counter()
        result = run(argument)
        was_long = time.perf_counter() - start > _LONG_RUN_SECONDS
        return result

    return call


@functools.cache
def _openmp_pause() -> Any:
    """It ends the calling thread's idle workers, and leaves other threads' alone."""
    try:
        # A look-up in a library also searches those that it links.
        return ctypes.CDLL(torch._C.__file__).omp_pause_resource_all
    except (OSError, AttributeError):
        return None
