"""The calls of this folder's kernels. Their headers explain the fields."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from omep.compilers.embedded.ir.calls import (
    Call,
    Epilogue,
    MatrixCall,
    Out,
)
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.kernels.gemm.calls import Gemm
from omep.compilers.embedded.kernels.headers import constants_of
from omep.graph.symbolic import Size

GROUP, SEGMENT, LENGTHS = (
    constants_of("qgemm/bounded_gemm.h")[name] for name in ("GROUP", "SEGMENT", "LENGTHS")
)


@dataclass(frozen=True, eq=False)
class ColumnLimits(Call):
    header = "qgemm/column_limits.h"

    b: Tensor
    panels: Size
    depth: Size
    zero_is_0: bool
    limits: Out
    totals: Out


@dataclass(frozen=True, eq=False)
class RowLengths(Call):
    header = "qgemm/row_lengths.h"

    a: Tensor
    rows: Size
    depth: Size
    zero: Tensor
    lengths: Out


@dataclass(frozen=True, eq=False)
class BoundedGemm(MatrixCall):
    header = "qgemm/bounded_gemm.h"

    gemm: Gemm
    zero: Tensor
    sums: Tensor
    lengths: Tensor
    limits: Tensor
    totals: Tensor

    def result(self) -> Tensor | None:
        return self.gemm.result()

    def finish(self) -> Epilogue | None:
        return self.gemm.finish()

    def finished(
        self, matrix: Tensor | None, epilogue: Epilogue | None, companion: Tensor | None
    ) -> Self | None:
        gemm = self.gemm.finished(matrix, epilogue, companion)
        return replace(self, gemm=gemm) if gemm else None
