"""The call of this folder's kernel. Its header explains the fields."""

from __future__ import annotations

from dataclasses import dataclass

from omep.compilers.embedded.ir.calls import Call, Out
from omep.compilers.embedded.ir.tensor import Tensor
from omep.graph.symbolic import Size


@dataclass(frozen=True, eq=False, kw_only=True)
class NumberTokensCall(Call):
    header = "padding/number_tokens.h"

    sequences: Size
    lengths: Tensor
    starts: Out
    sequence_of: Out
    position_of: Out
