"""``startup=background``: a session answers from ONNX Runtime while a child process compiles."""
