"""Running a region through om_pyrt, behind the same guards as a native run."""

from __future__ import annotations

import ctypes
import importlib
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import numpy as np

from omep.compilers.manifest import Manifest
from omep.errors import CompileError, OmepError, OptionError
from omep.graph.model import Array, DType
from omep.native.loader import load_library

LAYOUT_FILE = "layout.json"
_GUIDE = "https://github.com/onnx/onnx-mlir/blob/main/src/Runtime/python/om_pyrt/README.md"
#: As in adapter.c, region_abi.h and slack.h.
_NOTHING_TO_RUN, _INVALID_ARGUMENT, _VECTOR_ELEMENTS = -1, 1, 128


class _GuardResult(ctypes.Structure):
    _fields_ = (("shapes", ctypes.c_void_p), ("message", ctypes.c_char_p))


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
    """A host call that runs each stage in an ``om_pyrt.InferenceSession``."""

    def __init__(self, manifest: Manifest, folder: Path) -> None:
        self._layout = json.loads((folder / LAYOUT_FILE).read_bytes())
        # The adapter is loaded first, for it holds the OpenMP functions that the stages call.
        self._check = load_library(folder / manifest.library)["omep_onnx_mlir_check"]
        self._check.argtypes = (ctypes.c_int, *[ctypes.c_void_p] * 3)
        open_session = import_om_pyrt().InferenceSession
        tags = [stage["tag"] for stage in self._layout["stages"] if stage["tag"]]
        try:
            self._sessions = {t: open_session(str(folder / library_name(t)), tag=t) for t in tags}
        except RuntimeError as error:
            raise CompileError(f"om_pyrt cannot load the library: {error}") from error

    def __call__(self, inputs: Sequence[Array]) -> Sequence[Array]:
        slots = self._layout["slots"]
        sizes = np.empty(self._layout["size_count"], np.int64)
        # One omep_tensor a row. `held` keeps alive what the rows point to.
        table = np.zeros((len(slots), 3), np.uint64)
        held: dict[int, tuple[Array, Array]] = {}

        def hold(slot: int, value: Array) -> None:
            array, shape = _with_slack(value), np.array(value.shape, np.int64)
            held[slot] = array, shape
            table[slot] = array.ctypes.data, shape.ctypes.data, array.ndim

        for slot, value in enumerate(inputs):
            hold(slot, value)
        for index, stage in enumerate(self._layout["stages"]):
            types = [slots[slot] for slot in stage["outputs"]]
            has_work, shapes = self._guard(index, table, sizes, [rank for _, rank in types])
            if has_work:
                outputs = self._sessions[stage["tag"]].run([held[s][0] for s in stage["inputs"]])
                if len(outputs) != len(shapes) or not all(map(_has_shape, outputs, shapes)):
                    raise OmepError("onnx-mlir's code made an output of the wrong shape")
            else:
                pairs = zip(shapes, types, strict=True)
                outputs = [np.empty(shape, DType(dtype).numpy) for shape, (dtype, _) in pairs]
            for slot, value in zip(stage["outputs"], outputs, strict=True):
                hold(slot, value)
        return [held[slot][0] for slot in self._layout["outputs"]]

    def _guard(
        self, stage: int, table: Array, sizes: Array, ranks: list[int]
    ) -> tuple[bool, list[list[int]]]:
        """Whether the stage has anything to compute, and the shapes of its outputs."""
        shapes = np.empty(sum(ranks), np.int64)
        verdict = _GuardResult(shapes.ctypes.data)
        status = self._check(stage, table.ctypes.data, sizes.ctypes.data, ctypes.addressof(verdict))
        if status > 0:
            raise (IndexError if status == _INVALID_ARGUMENT else OmepError)(
                verdict.message.decode()
            )
        flat = iter(shapes.tolist())
        return status != _NOTHING_TO_RUN, [list(itertools.islice(flat, rank)) for rank in ranks]


def _with_slack(array: Array) -> Array:
    """A copy that vector loops may overrun. om_pyrt would copy a read-only input anyway."""
    copy = np.empty(array.size + _VECTOR_ELEMENTS, array.dtype)[: array.size].reshape(array.shape)
    copy[...] = array
    return copy


def _has_shape(array: Array, shape: list[int]) -> bool:
    pairs = zip(array.shape, shape, strict=False)
    return array.ndim == len(shape) and all(foreseen in (size, -1) for size, foreseen in pairs)
