"""Sessions that take and return torch tensors without copying them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnxruntime.capi._pybind_state import OrtValue
from torch import Tensor

import omep
from omep.options import PROVIDER_NAME
from omep.report import Report
from omep.session.selection import MUST_WAIT_KEY
from omep.torch._aten.executor import init_aten_op_executor
from omep.torch._aten.names import ATEN_DOMAIN
from omep.torch._runtime.threads import clear_of_torchs_threads
from omep.torch._settings import SessionSettings
from omep.torch._values import HALF_DTYPES

_FATAL_ONLY = 4
_DISABLED_OPTIMIZERS = "optimization.disable_specified_optimizers"
#: Shape inference reads small constants, and can only if the model itself holds them.
_LARGEST_INLINE_CONSTANT = 256
_HEAVY_OPERATORS = ("MatMul", "Gemm", "Conv", "ConvTranspose")


@dataclass(frozen=True)
class Session:
    #: From row-major inputs to fresh outputs.
    run: Callable[[Sequence[Tensor]], list[Tensor]]
    #: What runs the nodes that no region holds.
    runner: str
    #: ``None`` unless omep's provider is in the session.
    report: Report | None = None
    #: What must outlive the session.
    held: Any = None


#: Weak, as a session keeps as much memory as its largest run needed.
_shared: weakref.WeakValueDictionary[Hashable, Session] = weakref.WeakValueDictionary()


def shared_session(content: bytes, settings: SessionSettings, threads: int) -> Session:
    key = content, settings, threads
    session = _shared[key] = _shared.get(key) or open_session(content, settings, threads, {})
    return session


def open_session(
    content: bytes, settings: SessionSettings, threads: int, constants: Mapping[str, Tensor]
) -> Session:
    """The inputs that ``constants`` names become weights, and ``run`` takes the others."""
    if settings.reference:
        return _reference_session(content, constants)
    weights: dict[str, onnxruntime.OrtValue] = {}
    if constants:
        content, weights = _freeze(content, constants)
    providers = [(name, dict(pairs)) for name, pairs in settings.providers]
    if ATEN_DOMAIN.encode() in content:
        init_aten_op_executor()
    ours = PROVIDER_NAME in dict(providers)
    # Folding its Cast would double a narrow weight, which the compiler reads as it is.
    narrow = ours and any(tensor.dtype in HALF_DTYPES for tensor in constants.values())

    def create(on_torchs_threads: bool) -> Any:
        options = _session_options(settings, threads, on_torchs_threads)
        if weights:
            options.add_external_initializers(list(weights), list(weights.values()))
        if narrow:
            options.add_session_config_entry(_DISABLED_OPTIMIZERS, "ConstantFolding")
        make = omep.InferenceSession if ours else onnxruntime.InferenceSession
        return make(content, options, providers=providers, enable_fallback=0)

    session = create(on_torchs_threads=True)
    report = session.report() if ours else None
    run = _tensor_call(session)
    if threads > 1 and _works_on_orts_threads(report):
        if report and report.regions:
            session = create(on_torchs_threads=False)
        run = clear_of_torchs_threads(_tensor_call(session))
    return Session(run, "onnxruntime", report, (session, weights))


def _works_on_orts_threads(report: Report | None) -> bool:
    if report is None or not report.regions:
        return True
    return any(node.op_type in _HEAVY_OPERATORS for node in report.left_on_ort)


def _session_options(
    settings: SessionSettings, threads: int, on_torchs_threads: bool
) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Idle threads of either library spin, on the cores that the other then needs. So compiled
    # code runs on torch's own threads, and ONNX Runtime's go to sleep when a run ends.
    if on_torchs_threads:
        options.add_session_config_entry("omep.thread_pool", "openmp")
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry(MUST_WAIT_KEY, "1")
    # A pattern is kept for each shape ever seen, and the arena already reuses memory.
    options.enable_mem_pattern = False
    options.log_severity_level = _FATAL_ONLY
    if not settings.ort_optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def _crosses_as_bytes(value: Any) -> bool:
    """Older releases of ORT know DLPack's bools only as bytes, which a flag marks."""
    return value.type == "tensor(bool)" and "is_bool_tensor" in (OrtValue.from_dlpack.__doc__ or "")


def _tensor_call(session: Any) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    """Tensors cross by DLPack: ``Tensor.numpy`` would forbid the caller to resize them ever after.

    The Python layers of both libraries are passed by, as they cost more than a small graph does.
    """
    inputs = [(i, x.name, _crosses_as_bytes(x)) for i, x in enumerate(session.get_inputs())]
    outputs = [value.name for value in session.get_outputs()]
    bool_outputs = [i for i, x in enumerate(session.get_outputs()) if _crosses_as_bytes(x)]
    run, run_options = session._sess.run_with_ort_values, onnxruntime.RunOptions()
    run_options.log_severity_level = _FATAL_ONLY
    to_capsule, to_value, to_tensor = (
        torch._C._to_dlpack,
        OrtValue.from_dlpack,
        torch._C._from_dlpack,
    )

    def call(tensors: Sequence[Tensor]) -> list[Tensor]:
        feeds = {}
        for index, name, is_bool in inputs:
            tensor = tensors[index].contiguous()
            if is_bool:
                feeds[name] = to_value(to_capsule(tensor.view(torch.uint8)), True)
            else:
                feeds[name] = to_value(to_capsule(tensor))
        results: list[Tensor] = run(feeds, outputs, run_options).to_dlpacks(to_tensor)
        for index in bool_outputs:
            results[index] = results[index].view(torch.bool)
        return results

    return call


def _freeze(content: bytes, constants: Mapping[str, Tensor]) -> tuple[bytes, dict[str, Any]]:
    """The model with these inputs as initializers, and the data of the large ones."""
    import onnx

    model = onnx.load_from_string(content)
    inputs = [value for value in model.graph.input if value.name not in constants]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    weights = {}
    for name, tensor in constants.items():
        array = _array(tensor)
        if array.size <= _LARGEST_INLINE_CONSTANT:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
            continue
        element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        stub = model.graph.initializer.add(name=name, dims=array.shape, data_type=element)
        stub.data_location = onnx.TensorProto.EXTERNAL
        stub.external_data.add(key="location", value="in-memory")
        weights[name] = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, element)
    return model.SerializeToString(), weights


def _array(tensor: Tensor) -> Any:
    """A view. numpy has no bfloat16 of its own, so that goes by way of integers."""
    import onnx

    tensor = tensor.detach().contiguous()
    if tensor.dtype != torch.bfloat16:
        return np.from_dlpack(tensor)
    bfloat16 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
    return np.from_dlpack(tensor.view(torch.int16)).view(bfloat16)


def _tensor(array: Any) -> Tensor:
    array = np.array(array, order="C")
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _reference_session(content: bytes, constants: Mapping[str, Tensor]) -> Session:
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(content)
    names = [name for name in evaluator.input_names if name not in constants]
    weights = {name: _array(tensor) for name, tensor in constants.items()}

    def call(tensors: Sequence[Tensor]) -> list[Tensor]:
        feeds = weights | dict(zip(names, map(_array, tensors), strict=True))
        return list(map(_tensor, evaluator.run(None, feeds)))

    return Session(call, "onnx.reference")
