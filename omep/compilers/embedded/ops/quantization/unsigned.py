"""The operator that ``rewrites/unsign_activations.py`` puts in a graph. No model has it."""

from __future__ import annotations

from omep.compilers.embedded.builder import Builder
from omep.compilers.embedded.ir.arithmetic import cast
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.ops.registry import OMEP, Operation, operator
from omep.graph.model import DType


@operator("Unsign", domain=OMEP)
def lower_unsign(b: Builder, op: Operation) -> Tensor:
    """Adds 128 to an int8, which gives a uint8."""
    return Tensor(op[0].shape, cast(op[0].expr, DType.UINT8)).map("xor", 128)
