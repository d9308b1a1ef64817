"""PyTorch models on omep. These names are public; the modules with an underscore are not."""

from omep.torch import _requirements, config  # noqa: F401 (first, as it checks what is installed)
from omep.torch._aten.executor import init_aten_op_executor
from omep.torch._dynamo.backend import onnxmlir_backend, register_onnxmlir_backend
from omep.torch._dynamo.backend import register_upstream_name_if_free as _register
from omep.torch._frontends.factory import create_compiled_model, get_fused_aten_ops_dispatcher
from omep.torch._frontends.intercept import intercept_forward
from omep.torch._frontends.wrapper import ONNXMLIRTorch
from omep.torch._metrics import clear_metrics, explain, explain_context

__all__ = [
    "ONNXMLIRTorch",
    "clear_metrics",
    "config",
    "create_compiled_model",
    "explain",
    "explain_context",
    "get_fused_aten_ops_dispatcher",
    "init_aten_op_executor",
    "intercept_forward",
    "onnxmlir_backend",
    "register_onnxmlir_backend",
]

_register()
