"""The table itself. The first row that fits a step runs it."""

from __future__ import annotations

from typing import Any

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.steps import Step
from omep.compilers.embedded.selection import (
    attention,
    dynamic_int8,
    float_conv,
    float_gemm,
    integer_conv,
    integer_gemm,
    matmul_loops,
    narrow_conv,
    nbits_gemm,
)
from omep.compilers.embedded.selection.kernel import Kernel

KERNEL_TABLE: tuple[Kernel[Any], ...] = (
    *dynamic_int8.ROWS,
    float_gemm.BF16,
    matmul_loops.UNROLLED,
    *float_gemm.ROWS,
    *integer_gemm.ROWS,
    *nbits_gemm.ROWS,
    matmul_loops.REDUCTION,
    *attention.ROWS,
    *narrow_conv.ROWS,
    *float_conv.ROWS,
    *integer_conv.ROWS,
)
#: The kinds of step that need a kernel.
SELECTED = tuple({kernel.step for kernel in KERNEL_TABLE})


def select(b: Builder, step: Step) -> Kernel[Any]:
    for kernel in KERNEL_TABLE:
        if kernel.fits(b, step):
            return kernel
    first, second = step.operand_types()
    raise UnsupportedError(f"no kernel takes {first.label} with {second.label}")


def emit_for_kernel(b: Builder, step: Step) -> float:
    """Emits a step that a kernel will run, and counts and returns its gain. For lowerings."""
    gain = select(b, step).gain(b, step)
    b.gain += gain
    b.emit(step)
    return gain
