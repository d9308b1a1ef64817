"""The hook that makes ``import onnxruntime`` alone enough. Python imports it as it starts."""
