"""ATen nodes in ONNX models, which torch runs inside a session."""
