"""PyTorch models on omep. These names are public; the modules with an underscore are not."""

from omep.torch import config
from omep.torch._aten_nodes import init_aten_op_executor
from omep.torch._backend import onnxmlir_backend, register_onnxmlir_backend
from omep.torch._factory import create_compiled_model
from omep.torch._intercept import intercept_forward
from omep.torch._metrics import explain, explain_context
from omep.torch._wrapper import ONNXMLIRTorch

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
