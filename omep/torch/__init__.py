"""PyTorch models on omep. These names are public; the modules with an underscore are not."""

from omep.torch import config
from omep.torch._aten.executor import init_aten_op_executor
from omep.torch._dynamo.backend import onnxmlir_backend, register_onnxmlir_backend
from omep.torch._frontends.factory import create_compiled_model
from omep.torch._frontends.intercept import intercept_forward
from omep.torch._frontends.wrapper import ONNXMLIRTorch
from omep.torch._metrics import explain, explain_context

__all__ = [
    "ONNXMLIRTorch",
    "config",
    "create_compiled_model",
    "explain",
    "explain_context",
    "init_aten_op_executor",
    "intercept_forward",
    "onnxmlir_backend",
    "register_onnxmlir_backend",
]
