"""The operator that ``rewrites/retype_activations.py`` puts in a graph. No model has it."""

from __future__ import annotations

from omep.compilers.embedded.builder import Builder
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.ops.linalg.quantized import Quantized
from omep.compilers.embedded.ops.registry import OMEP, Operation, operator
from omep.graph.model import DType


@operator("Retype", domain=OMEP)
def lower_retype(b: Builder, op: Operation) -> Tensor:
    """The same numbers. If they were dequantized from bytes, now from bytes of another type."""
    x = Quantized.behind(op[0])
    return x.retyped(DType(op.attribute("to", 0))).real if x else op[0]
