"""Running a region's stages through om_pyrt. The adapter does all else, as in a native run."""

from __future__ import annotations

import ctypes
import importlib
import json
import math
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from omep.compilers.interface import RegionRun
from omep.compilers.manifest import Manifest
from omep.errors import CompileError, OmepError, OptionError
from omep.graph.model import Array, DType
from omep.native.loader import load_library

LAYOUT_FILE = "layout.json"
_GUIDE = "https://github.com/onnx/onnx-mlir/blob/main/src/Runtime/python/om_pyrt/README.md"
#: As in slack.h.
_VECTOR_ELEMENTS = 128


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("rank", ctypes.c_int64),
    )


#: The ``stage_runner`` of adapter.c.
_StageRunner = ctypes.CFUNCTYPE(None, ctypes.c_int, *[ctypes.POINTER(_Tensor)] * 2)


def library_name(tag: str) -> str:
    return f"lib{tag}.so"


def import_om_pyrt() -> ModuleType:
    try:
        return importlib.import_module("om_pyrt")
    except ImportError as error:
        raise OptionError(
            f"runtime=om_pyrt needs the om_pyrt package, which cannot be imported ({error}). "
            f"Build it from onnx-mlir's source, as {_GUIDE} explains, or use runtime=native."
        ) from error


class PyrtRegion:
    """A host call under which the adapter runs each stage in an ``om_pyrt.InferenceSession``."""

    def __init__(self, manifest: Manifest, folder: Path) -> None:
        self._layout = json.loads((folder / LAYOUT_FILE).read_bytes())
        # The adapter is loaded first, for it holds the functions that the stages call.
        self._set_runner = load_library(folder / manifest.library)["omep_onnx_mlir_set_runner"]
        open_session = import_om_pyrt().InferenceSession
        tags = [stage["tag"] for stage in self._layout["stages"] if stage["tag"]]
        try:
            self._sessions = {t: open_session(str(folder / library_name(t)), tag=t) for t in tags}
        except RuntimeError as error:
            raise CompileError(f"om_pyrt cannot load the library: {error}") from error

    def __call__(self, run: RegionRun) -> Sequence[Array]:
        # The adapter reads these until the run ends.
        held: list[Any] = []
        raised: list[BaseException] = []

        def run_stage(index: int, values: Any, results: Any) -> None:
            try:
                for position, array in enumerate(self._outputs(index, values)):
                    shape = (ctypes.c_int64 * array.ndim)(*array.shape)
                    held.append((array, shape))
                    results[position] = _Tensor(array.ctypes.data, shape, array.ndim)
            except BaseException as error:  # ctypes would swallow it.
                raised.append(error)

        self._set_runner(runner := _StageRunner(run_stage))
        held.append(runner)
        try:
            return run.run_compiled()
        except OmepError as error:
            raise (raised or [error])[0] from None
        finally:
            self._set_runner(None)

    def _outputs(self, index: int, values: Any) -> list[Array]:
        stage, slots = self._layout["stages"][index], self._layout["slots"]
        inputs = []
        for slot in stage["inputs"]:
            dtype, shape = DType(slots[slot]).numpy, values[slot].shape[: values[slot].rank]
            if slot in stage["blanks"]:
                inputs.append(np.empty(shape, dtype))
            else:
                # om_pyrt would copy an input that is read-only.
                memory = ctypes.c_char * (math.prod(shape) * dtype.itemsize)
                inputs.append(
                    np.frombuffer(
                        memoryview(memory.from_address(values[slot].data)), dtype
                    ).reshape(shape)
                )
        outputs: list[Array] = self._sessions[stage["tag"]].run(inputs)
        if [DType.of(array) for array in outputs] != [slots[slot] for slot in stage["outputs"]]:
            raise OmepError("onnx-mlir's code made outputs of the wrong types")
        is_last = stage is self._layout["stages"][-1]
        return [
            np.asarray(array, order="C") if is_last else _with_slack(array) for array in outputs
        ]


def _with_slack(array: Array) -> Array:
    """A copy that vector loops may overrun."""
    copy = np.empty(array.size + _VECTOR_ELEMENTS, array.dtype)[: array.size].reshape(array.shape)
    copy[...] = array
    return copy
