"""The calls of this folder's kernels. Their headers explain the fields."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from omep.compilers.embedded.ir.calls import Epilogue, MatrixCall, Out
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.kernels.conv.calls import WindowsStruct
from omep.compilers.embedded.kernels.headers import constants_of

DEPTHWISE_CHUNK, MOST_DEPTHWISE_SPAN = (
    constants_of("qconv/integer_depthwise.h")[name]
    for name in ("DEPTHWISE_CHUNK", "MOST_DEPTHWISE_SPAN")
)


@dataclass(frozen=True, eq=False, kw_only=True)
class IntegerDepthwise(MatrixCall):
    header = "qconv/integer_depthwise.h"

    in_: WindowsStruct
    channels: int
    flip: int
    zero: Tensor
    weights: Tensor
    start: Tensor
    out: Out | None
    epilogue: Epilogue | None = None

    def result(self) -> Tensor | None:
        return self.out.tensor if self.out else None

    def finished(
        self, matrix: Tensor | None, epilogue: Epilogue | None, companion: Tensor | None
    ) -> Self | None:
        # An epilogue with a target of its own spares the copy to the matrix.
        return None if matrix else replace(self, out=None, epilogue=epilogue)
