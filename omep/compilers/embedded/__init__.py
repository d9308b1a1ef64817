"""The embedded compiler: ONNX operators, a loop IR, then C with vector extensions."""
