"""The calls of this folder's kernels. Their headers explain the fields."""

from __future__ import annotations

from dataclasses import dataclass

from omep.compilers.embedded.ir.calls import (
    Batch,
    Call,
    Out,
)
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.kernels.headers import constants_of
from omep.graph import symbolic as sym
from omep.graph.symbolic import Size

#: By ONNX's name for the reduction.
SCATTER_MODES = {
    name: constants_of("misc/scatter.h")[f"SCATTER_{mode}"]
    for name, mode in {
        "none": "REPLACE",
        "add": "ADD",
        "mul": "MUL",
        "max": "MAX",
        "min": "MIN",
    }.items()
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Recurrent(Call):
    header = "misc/recurrent.h"

    steps: Size
    longest: Size
    batch: Size
    hidden: int
    is_reversed: bool
    inputs: Tensor
    weights: Tensor
    candidate_weights: Tensor | None
    lengths: Tensor | None
    first_state: Tensor
    first_cell: Tensor | None
    state: Out
    cell: Out | None
    out: Out
    out_step: Size
    peepholes: Tensor | None
    bias_before_reset: Tensor | None


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan(Call):
    header = "misc/scan.h"

    to: Out
    from_: Tensor
    outer: Size
    length: Size
    inner: Size
    element_bytes: int
    is_float: bool
    multiplies: bool
    is_reversed: bool
    is_exclusive: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class Scatter(Call):
    header = "misc/scatter.h"

    to: Out
    offsets: Tensor
    updates: Tensor
    runs: Size
    run_length: Size
    mode: int
    element_bytes: int
    is_float: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class Transpose(Call):
    header = "misc/transpose.h"

    batches: Size
    rows: Size
    columns: Size
    element_bytes: int
    from_: Tensor
    from_batch: Batch
    from_row: Size
    to: Out
    to_batch: Batch
    to_row: Size

    @classmethod
    def of(cls, source: Tensor, copy: Tensor) -> Transpose:
        """Of two stacks of matrices: the source has contiguous rows, and the copy columns."""
        return cls(
            batches=sym.product(source.shape[:-2]),
            rows=source.shape[-2],
            columns=source.shape[-1],
            element_bytes=source.dtype.numpy.itemsize,
            from_=source,
            from_batch=Batch.of(source),
            from_row=source.strides[-2],
            to=Out(copy),
            to_batch=Batch.of(copy),
            to_row=copy.strides[-1],
        )
