"""The calls of this folder's kernels. Their headers explain the fields."""

from __future__ import annotations

from dataclasses import dataclass

from omep.compilers.embedded.ir.calls import Call, Out
from omep.compilers.embedded.ir.tensor import Tensor
from omep.graph.symbolic import Size


@dataclass(frozen=True, eq=False)
class PackBlocks(Call):
    header = "nbits/nbits_pack.h"

    to: Out
    k: Size
    n: Size
    values: Tensor
    stride_k: Size
    stride_n: Size
    is_signed: bool
    scales: Tensor
    zeros: Tensor | None


@dataclass(frozen=True, eq=False)
class QuantizeRows(Call):
    header = "nbits/nbits_quantize.h"

    to: Out
    m: Size
    k: Size
    a: Tensor
    lda: Size


@dataclass(frozen=True, eq=False)
class QuantizeWeights(Call):
    header = "nbits/quantize_weights.h"

    to: Out
    from_: Tensor
    blocks: int
