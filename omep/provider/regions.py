"""Python's handle on a region inside the shim."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from omep.errors import CompileError, OmepError
from omep.graph.model import Array, DType
from omep.native.platform.mappings import FileMapping, mapping_of
from omep.provider import abi, host_calls
from omep.provider.graph_reader import Fusion

#: A region's inputs, or its outputs: names with their types.
Ports = Sequence[tuple[str, DType]]


class Region:
    """The provider frees it once ONNX Runtime has accepted it; until then, ``discard`` does."""

    def __init__(self, shim: ctypes.CDLL, provider: int, inputs: Ports, outputs: Ports) -> None:
        self._shim, self.inputs, self.outputs = shim, inputs, outputs
        self._host_function: Any = None
        #: The files that it reads when it runs.
        self._held: list[FileMapping] = []
        self.address: int = shim.omep_new_region(provider, len(inputs), len(outputs))
        if not self.address:
            raise MemoryError

    def prepare(self, library: ctypes.CDLL, weights: Sequence[Array]) -> None:
        """Have the library pack its weights, which may die afterwards unless it holds them."""
        if (version := library.omep_region_abi()) > abi.REGION_ABI_VERSION:
            raise CompileError(f"a region's library needs a newer omep (its ABI is {version})")
        dense = [np.asarray(weight, order="C") for weight in weights]
        shapes = [abi.array_of(ctypes.c_int64, weight.shape) for weight in dense]
        tensors = [
            abi.RawTensor(weight.ctypes.data, shape, weight.ndim)
            for weight, shape in zip(dense, shapes, strict=True)
        ]
        mappings = list(dict.fromkeys(filter(None, map(mapping_of, dense))))
        files = abi.array_of(abi.MappedFile, [(one.address, one.size) for one in mappings])
        status = self._shim.omep_prepare_region(
            self.address,
            library.omep_region_prepare,
            library.omep_region_run,
            abi.array_of(abi.RawTensor, tensors),
            abi.array_of(ctypes.c_size_t, [weight.itemsize for weight in dense]),
            len(dense),
            files,
            len(files),
        )
        self._held = [one for one, file in zip(mappings, files, strict=True) if file.is_held]
        abi.check(self._shim, status)

    def run_in_python(self, handler: host_calls.Handler) -> None:
        types = [dtype for _, dtype in self.inputs], [dtype for _, dtype in self.outputs]
        self._host_function = host_calls.as_c_function(self._shim, handler, *types)
        self._shim.omep_set_host_call(self.address, self._host_function)

    def way_to_run_natively(self) -> Callable[[], None]:
        """For a handler to keep: it holds no reference to this object, and so makes no cycle."""
        return functools.partial(self._shim.omep_set_host_call, self.address, None)

    def connect(self, fusion: Fusion) -> None:
        """Match inputs and outputs to the fused node's, which ONNX Runtime orders its own way."""
        given = {name: position for position, name in enumerate(fusion.inputs)}
        wanted = {name: position for position, name in enumerate(fusion.outputs)}
        strays = dict(self.inputs).keys() - given.keys() | wanted.keys() - dict(self.outputs).keys()
        if strays:
            raise OmepError(f"a region and its fused node disagree on {sorted(strays)}")
        ports = [(given[name], dtype) for name, dtype in self.inputs]
        ports += [(wanted.get(name, -1), dtype) for name, dtype in self.outputs]
        table = np.array([(position, dtype.numpy.itemsize) for position, dtype in ports], np.int64)
        self._shim.omep_connect_region(self.address, table.ctypes.data)

    def discard(self) -> None:
        self._shim.omep_free_region(self.address)
