"""The shim's structs and functions, as ctypes sees them."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from omep.errors import OmepError
from omep.graph.model import Array

REGION_ABI_VERSION = 2
OK, INVALID_ARGUMENT, FAIL, NO_MEMORY, TERMINATED = range(5)


class RawTensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("shape", POINTER(c_int64)), ("rank", c_int64))


class Runtime(ctypes.Structure):
    _fields_ = (
        ("output", CFUNCTYPE(c_void_p, c_void_p, c_int64, POINTER(c_int64), c_int64)),
        ("allocate", c_void_p),
        ("release", c_void_p),
        ("keep", c_void_p),
        ("parallel_for", c_void_p),
        ("fail", CFUNCTYPE(c_int, c_void_p, c_int, c_char_p)),
        ("threads", c_int64),
        ("saturates_bytes", c_int64),
        ("output_in_place", c_void_p),
        ("hold", c_void_p),
    )


class MappedFile(ctypes.Structure):
    _fields_ = (("start", c_void_p), ("bytes", c_size_t), ("is_held", c_bool))


class RawBytes(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("room", c_size_t))


class Description(ctypes.Structure):
    _fields_ = (
        ("numbers", RawBytes),
        ("names", RawBytes),
        ("bytes", RawBytes),
        ("error", c_void_p),
    )


Slot = POINTER(c_void_p)
HostRun = CFUNCTYPE(None, c_void_p, POINTER(RawTensor), POINTER(c_int))
Open = CFUNCTYPE(None, Slot, c_void_p, c_void_p)
Claim = CFUNCTYPE(None, Slot, c_void_p, c_void_p, c_void_p)
Accept = CFUNCTYPE(None, Slot, c_void_p, c_void_p, c_void_p, Slot, Slot)


class Callbacks(ctypes.Structure):
    _fields_ = (("open", Open), ("claim", Claim), ("accept", Accept), ("interrupt", c_void_p))


_POINTER, _SIZE = c_void_p, c_size_t
#: The result, then the parameters.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "omep_install": (None, _POINTER, c_char_p),
    "omep_configure": (None, _POINTER, c_int64, c_int, _POINTER, c_bool),
    "omep_is_replaced": (c_bool, _POINTER, c_char_p),
    "omep_set_compatibility": (c_bool, _POINTER, c_char_p),
    "omep_new_reader": (_POINTER, c_bool, c_char_p, c_char_p),
    "omep_read_node": (_POINTER, _POINTER, _POINTER, _POINTER),
    "omep_free_reader": (None, _POINTER),
    "omep_is_closed": (c_bool, _POINTER),
    "omep_free_provider": (None, _POINTER),
    "omep_claim": (_POINTER, _POINTER, _POINTER, _SIZE, c_bool),
    "omep_new_error": (_POINTER, c_char_p),
    "omep_take_error": (None, _POINTER, _POINTER, _SIZE),
    "omep_new_attribute": (_POINTER, c_char_p, _POINTER, c_int, _POINTER),
    "omep_new_context_node": (_POINTER, c_char_p, *(_POINTER, _SIZE) * 3, _POINTER),
    "omep_describe_graph": (None, _POINTER, _POINTER),
    "omep_describe_fusion": (None, _POINTER, _POINTER, _POINTER),
    "omep_describe_config": (None, _POINTER, _POINTER),
    "omep_free_description": (None, _POINTER),
    "omep_new_region": (_POINTER, _POINTER, _SIZE, _SIZE),
    "omep_prepare_region": (_POINTER, *(_POINTER,) * 5, _SIZE, _POINTER, _SIZE),
    "omep_connect_region": (None, _POINTER, _POINTER),
    "omep_set_host_call": (None, _POINTER, _POINTER),
    "omep_free_region": (None, _POINTER),
    "omep_run_captured": (c_int, _POINTER, _POINTER),
    "omep_take_failure": (_POINTER, _POINTER),
}

_memory_at = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_ssize_t, c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_READ_ONLY = 0x100


def declare(shim: ctypes.CDLL) -> None:
    for name, (result, *parameters) in _SIGNATURES.items():
        function = getattr(shim, name)
        function.restype, function.argtypes = result, parameters


def check(shim: ctypes.CDLL, status: int | None) -> None:
    """Raise an error status of ONNX Runtime's, and free it."""
    if status:
        message = ctypes.create_string_buffer(4096)
        shim.omep_take_error(status, message, len(message))
        raise OmepError(message.value.decode(errors="replace"))


def encode(text: str) -> bytes:
    """ONNX's names are bytes, which need not be UTF-8."""
    return text.encode(errors="surrogateescape")


def decode(data: bytes | memoryview) -> str:
    return str(data, "utf-8", "surrogateescape")


def view_memory(address: int | None, size: int) -> memoryview:
    view: memoryview = _memory_at(address, size, _READ_ONLY) if size else memoryview(b"")
    return view


def view_array(address: int | None, dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
    """A read-only array over memory that belongs to somebody else."""
    size = dtype.itemsize
    for length in shape:
        size *= length
    return np.frombuffer(view_memory(address, size), dtype).reshape(shape)


def view_tensor(tensor: RawTensor, dtype: np.dtype[Any]) -> Array:
    return view_array(tensor.data, dtype, tensor.shape[: tensor.rank] if tensor.rank else ())


def array_of(element: Any, values: Sequence[Any]) -> Any:
    return (element * len(values))(*values)
