"""Programs that reach ONNX Runtime through a library, and know nothing of omep."""
