"""The machine's float32 FMA peak, and the multiplications that a model asks for."""

import ctypes
import functools
import math
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnxruntime

from omep.analysis.profiling import profile
from omep.native.cpu import host_cpu
from omep.native.loader import load_library
from omep.native.toolchain import compile_object, link_library


@functools.cache
def _kernel():
    cpu = host_cpu()
    flags = [*cpu.flags, "-O2", "-ffp-contract=fast", f"-DVECTOR_BYTES={cpu.vector_bytes}"]
    with tempfile.TemporaryDirectory() as folder:
        compiled, library = Path(folder, "peak.o"), Path(folder, "peak.so")
        compile_object(Path(__file__).with_name("peak.c"), compiled, flags, 60)
        link_library([compiled], library, 60)
        kernel = load_library(library).multiply_adds
    kernel.restype = ctypes.c_double
    kernel.argtypes = ctypes.c_long, ctypes.c_float, ctypes.POINTER(ctypes.c_float)
    return kernel


@functools.cache
def peak_multiply_adds(threads):
    """A second's worth, at the best of several tries."""
    kernel, rates = _kernel(), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(6):
            started = time.perf_counter()
            done = sum(
                pool.map(lambda _: kernel(15_000_000, 0.5, ctypes.c_float(1)), range(threads))
            )
            rates.append(done / (time.perf_counter() - started))
    return max(rates)


def _multiply_adds(op_type, inputs, outputs):
    if op_type in ("MatMul", "MatMulInteger", "MatMulNBits"):
        return math.prod(outputs[0]) * inputs[0][-1]
    if op_type in ("Attention", "QAttention") and len(inputs[1]) == 2:
        # ORT's own: the projection by its weights, then the scores and their sums.
        return math.prod(inputs[0]) * (inputs[1][1] + 2 * inputs[0][1])
    if op_type == "Gemm":
        return math.prod(inputs[0]) * outputs[0][1]
    if op_type in ("Conv", "ConvInteger"):
        return math.prod(outputs[0]) * math.prod(inputs[1][1:])
    if op_type == "ConvTranspose":
        return math.prod(inputs[0]) * math.prod(inputs[1][1:])
    if op_type in ("LSTM", "GRU"):
        return math.prod(inputs[0][:2]) * (math.prod(inputs[1]) + math.prod(inputs[2]))
    return 0


def model_multiply_adds(path, feeds):
    """Counted directly, so a kernel that skips some (Winograd, causal masks) can pass 100%."""

    def open_session(settings):
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.add_session_config_entry("session.disable_prepacking", "1")
        settings.log_severity_level = 3
        return onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])

    _, kernels = profile(open_session, feeds, seconds=0)
    return sum(_multiply_adds(k.op_type, *call) for k in kernels for call in k.calls)
