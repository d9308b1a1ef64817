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
from omep.compilers.embedded.kernels.conv.calls import DirectConv, FilterLayout
from omep.compilers.embedded.kernels.headers import constants_of
from omep.graph.symbolic import Size

MOST_WINOGRAD_CHANNELS = constants_of("winograd/winograd.h")["MOST_WINOGRAD_CHANNELS"]


@dataclass(frozen=True, eq=False)
class TransformFilters(Call):
    header = "winograd/transform_filters.h"

    points_y: int
    points_x: int
    taps_y: int
    taps_x: int
    layout: FilterLayout
    from_: Tensor
    transformed_layout: FilterLayout
    to: Out


@dataclass(frozen=True, eq=False)
class WeighChannels(Call):
    header = "winograd/weigh_channels.h"

    layout: FilterLayout
    filters: Tensor
    scales: Out
    are_mixed: Out


@dataclass(frozen=True, eq=False)
class Winograd(MatrixCall):
    header = "winograd/winograd.h"

    direct: DirectConv
    is_worthwhile: Size
    points_y: int
    points_x: int
    transformed_layout: FilterLayout
    transformed: Tensor
    scales: Tensor
    are_mixed: Tensor
    epilogue: Epilogue | None = None
    companion: Tensor | None = None

    def result(self) -> Tensor | None:
        return self.direct.result()

    def finished(
        self, matrix: Tensor | None, epilogue: Epilogue | None, companion: Tensor | None
    ) -> Self | None:
        direct = self.direct.finished(matrix, None, None)
        if direct is None:
            return None
        return replace(self, direct=direct, epilogue=epilogue, companion=companion)
