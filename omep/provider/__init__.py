"""The plugin that ONNX Runtime loads, and what connects it to sessions."""
