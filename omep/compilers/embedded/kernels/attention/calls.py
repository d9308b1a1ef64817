"""The calls of this folder's kernels. Their headers explain the fields."""

from __future__ import annotations

from dataclasses import dataclass

from omep.compilers.embedded.ir.calls import (
    Batch,
    Call,
    Epilogue,
    Out,
)
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.kernels.headers import constants_of
from omep.graph.symbolic import Size

LARGEST_HEAD = constants_of("attention/attention.h")["OMEP_LARGEST_HEAD"]


@dataclass(frozen=True, eq=False, kw_only=True)
class AttentionCall(Call):
    header = "attention/attention.h"

    batches: Size
    queries: Size
    keys: Size
    head_size: Size
    value_size: Size
    softmax_batch: Batch
    product_batch: Batch
    q: Tensor
    k: Tensor
    v: Tensor
    out: Out
    q_batch: Batch
    k_batch: Batch
    v_batch: Batch
    out_batch: Batch
    q_row: Size
    k_row: Size
    v_row: Size
    out_row: Size
    scale: float
    adjust_across_queries: Epilogue | None = None
    adjust_across_keys: Epilogue | None = None
    nan_is_zero: bool = False
