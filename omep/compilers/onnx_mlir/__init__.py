"""Regions compiled by the real onnx-mlir, and called through its C ABI or om_pyrt."""
