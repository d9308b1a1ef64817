"""Where pickles of compiled modules look for the backend."""

from omep.torch._dynamo.backend import onnxmlir_backend

__all__ = ["onnxmlir_backend"]
