"""The one comparison of omep's answers with ONNX Runtime's."""
