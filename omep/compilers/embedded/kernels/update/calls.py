"""The call of this folder's kernel. Its header explains the fields."""

from __future__ import annotations

from dataclasses import dataclass

from omep.compilers.embedded.ir.calls import Out
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.ir.update import InPlaceCall
from omep.graph.symbolic import Size


@dataclass(frozen=True, eq=False, kw_only=True)
class UpdateCall(InPlaceCall):
    header = "update/update.h"

    to: Out
    base: Tensor | None
    sequences: Size = 1
    heads: Size = 1
    rows: Size
    row_bytes: Size
    base_rows: Size
    value: Tensor | None = None
    new_rows: Size = 0
    sequence_stride: Size = 0
    head_stride: Size = 0
    row_stride: Size = 0
    starts: Tensor | None = None
    evicted: Tensor | None = None
    truncates: bool = False
