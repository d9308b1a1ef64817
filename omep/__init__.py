"""The OnnxMlirProvider for ONNX Runtime."""
