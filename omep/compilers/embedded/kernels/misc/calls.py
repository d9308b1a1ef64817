"""The calls of this folder's kernels. Their headers explain the fields."""

from __future__ import annotations

from dataclasses import dataclass

from omep.compilers.embedded.ir.calls import Call, Out
from omep.compilers.embedded.ir.tensor import Shape, Tensor
from omep.compilers.embedded.kernels.headers import constants_of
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

    rank: int
    element_bytes: int
    sizes_: Shape
    from_strides: Shape
    to_strides: Shape
    from_: Tensor
    to: Out

    @classmethod
    def of(cls, source: Tensor, copy: Tensor) -> Transpose:
        return cls(
            rank=source.rank,
            element_bytes=source.dtype.numpy.itemsize,
            sizes_=source.shape,
            from_strides=source.strides,
            to_strides=copy.strides,
            from_=source,
            to=Out(copy),
        )
