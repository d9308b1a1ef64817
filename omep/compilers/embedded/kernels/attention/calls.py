"""The calls of this folder's kernels. Their headers explain the fields."""

from __future__ import annotations

from dataclasses import dataclass

from omep.compilers.embedded.ir.calls import Batch, Call, Epilogue, Out, Struct
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.kernels.headers import constants_of
from omep.graph.model import DType
from omep.graph.symbolic import Size

LARGEST_HEAD = constants_of("attention/attention.h")["OMEP_LARGEST_HEAD"]
#: By the type of the keys and values.
SOURCES = {
    DType.FLOAT32: "attention/attention.c",
    DType.FLOAT16: "attention/f16_attention.c",
    DType.BFLOAT16: "attention/bf16_attention.c",
}


@dataclass(frozen=True, eq=False)
class Matrices(Struct):
    data: Tensor | Out
    batch: Batch
    row: Size
    column: Size

    @classmethod
    def of(cls, view: Tensor, *, is_written: bool = False) -> Matrices:
        column = 1 if view.shape[-1] == 1 else view.strides[-1]
        return cls(Out(view) if is_written else view, Batch.of(view), view.strides[-2], column)


@dataclass(frozen=True, eq=False, kw_only=True)
class AttentionCall(Call):
    header = "attention/attention.h"

    sequences: Size
    heads: Size
    group: Size
    queries: Size
    keys: Size
    head_size: Size
    value_size: Size
    softmax_batch: Batch | None
    scores_batch: Batch | None
    q: Matrices
    k: Matrices
    v: Matrices
    out: Matrices
    scale: float
    causal: bool | None
    window: int | None
    clamps_window: bool | None
    query_starts: Tensor | None
    query_lengths: Tensor | None
    key_lengths: Tensor | None
    key_rows: Tensor | None
    query_rows: Tensor | None
    sinks: Tensor | None
    score_mod_across_queries: Epilogue | None
    score_mod_across_keys: Epilogue | None
    nan_is_zero: bool | None
    masked_is_zero: bool | None

    @property
    def source(self) -> str:
        assert isinstance(self.k.data, Tensor)
        return SOURCES[self.k.data.dtype]
