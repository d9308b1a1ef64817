"""One rule for each operator that onnx-mlir takes. Importing a module fills the table.

A rule refuses what onnx-mlir gets wrong or rewrites it to a form that it gets right, and states
the conditions on shapes that its code relies on. ``tools/check_onnx_mlir.py`` tests them all.
"""

from omep.compilers.onnx_mlir.operators import (
    elementwise,
    indexing,
    matmul,
    movement,
    normalization,
    recurrent,
    reductions,
    windows,
)

__all__ = [
    "elementwise",
    "indexing",
    "matmul",
    "movement",
    "normalization",
    "recurrent",
    "reductions",
    "windows",
]
