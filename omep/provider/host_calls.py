"""Regions that the shim hands back to Python."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from omep.compilers.interface import HostCall
from omep.errors import OmepError
from omep.graph.model import Array, DType
from omep.provider import abi


@dataclass(frozen=True)
class RegionCall:
    """One run of a region. Its arrays are read-only views that die when it returns."""

    shim: ctypes.CDLL
    runtime: int
    inputs: Sequence[Array]
    output_types: Sequence[DType]

    def run_compiled(self) -> list[Array]:
        """What the region's library makes of the inputs."""
        outputs = (abi.RawTensor * len(self.output_types))()
        status = self.shim.omep_run_captured(self.runtime, outputs)
        if status in (abi.NO_MEMORY, abi.TERMINATED):
            raise MemoryError  # The cause is recorded, and the first one counts.
        try:
            abi.check(self.shim, self.shim.omep_take_failure(self.runtime))
        except OmepError as error:
            raise IndexError(str(error)) if status == abi.INVALID_ARGUMENT else error from None
        if status != abi.OK or not all(tensor.data for tensor in outputs):
            raise OmepError("a region failed and gave no cause")
        pairs = zip(outputs, self.output_types, strict=True)
        return [abi.view_tensor(tensor, dtype.numpy) for tensor, dtype in pairs]


Handler = Callable[[RegionCall], Sequence[Array]]


def plain_handler(function: HostCall) -> Handler:
    return lambda call: function(call.inputs)


def as_c_function(
    shim: ctypes.CDLL, handler: Handler, input_types: Sequence[DType], output_types: Sequence[DType]
) -> Any:
    """The result must be kept for as long as the shim may call it."""
    # A program of onnxruntime-genai's has no other need of this large module.
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

    dtypes = [dtype.numpy for dtype in input_types]

    def run(address: int, tensors: Any, status: Any) -> None:
        runtime = abi.Runtime.from_address(address)
        try:
            inputs = [abi.view_tensor(tensors[i], dtype) for i, dtype in enumerate(dtypes)]
            outputs = handler(RegionCall(shim, address, inputs, output_types))
            status[0] = _deliver(runtime, outputs, output_types)
        except KeyboardInterrupt:
            return  # The shim sees that the status is unwritten, and raises it again.
        except BaseException as error:
            bad_input = isinstance(error, InvalidArgument | IndexError)
            message = f"{type(error).__name__}: {error}".encode(errors="replace")
            status[0] = runtime.fail(
                address, abi.INVALID_ARGUMENT if bad_input else abi.FAIL, message
            )

    return abi.HostRun(run)


def _deliver(runtime: abi.Runtime, outputs: Sequence[Array], types: Sequence[DType]) -> int:
    if len(outputs) != len(types):
        raise OmepError(f"a region made {len(outputs)} outputs, not {len(types)}")
    for index, (output, dtype) in enumerate(zip(outputs, types, strict=True)):
        array = np.asarray(output, order="C")
        if array.dtype != dtype.numpy:
            raise OmepError(f"output {index} of a region is {array.dtype}, not {dtype.numpy}")
        shape = abi.array_of(ctypes.c_int64, array.shape)
        target = runtime.output(ctypes.addressof(runtime), index, shape, array.ndim)
        if not target:
            return abi.NO_MEMORY
        ctypes.memmove(target, array.ctypes.data, array.nbytes)
    return abi.OK
