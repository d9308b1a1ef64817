"""Random graphs against stock ONNX Runtime: `python -m tools.random_graphs`."""
