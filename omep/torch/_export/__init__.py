"""From an AOT graph to ONNX models: what torch keeps, the segments, and their translation."""
