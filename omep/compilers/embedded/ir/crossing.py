"""Calls of the crossed product, which ``kernels/gemm/crossed.h`` explains."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from omep.compilers.embedded.ir.calls import pack, packed_product
from omep.compilers.embedded.ir.steps import Call, Out
from omep.compilers.embedded.ir.tensor import Tensor, empty
from omep.compilers.embedded.target import Target
from omep.graph import symbolic as sym
from omep.graph.symbolic import Size

#: As in ``kernels/gemm/crossed.h`` and ``kernels/gemm/crossed.c``.
_ROUND, _FEWEST_ROWS = 8, 45
#: Each row and each column has work of its own, which a smaller matrix does not repay.
_LEAST_SIDE, _LEAST_WEIGHTS = 96, 96 * 192


def is_worth_crossing(rows: Size, weights: Tensor, target: Target) -> bool:
    depth, columns = map(sym.hint, weights.shape)
    return (
        target.crosses_products
        and sym.highest(rows) >= _FEWEST_ROWS
        and depth % _ROUND == 0
        and min(depth, columns) >= _LEAST_SIDE
        and depth * columns >= _LEAST_WEIGHTS
    )


@dataclass(frozen=True)
class CrossedWeights:
    packed: Tensor
    notes: Tensor
    #: The step that fills both.
    preparation: Call

    @classmethod
    def of(cls, matrix: Tensor, target: Target) -> CrossedWeights:
        packed, packing = pack(matrix, target.panel)
        panels, depth, panel = packed.shape
        notes = empty(matrix.dtype, (panel + depth + 2 * panels * panel,))
        fields: dict[str, Any] = {"matrix": packing.fields, "notes": Out(notes)}
        fields["on_any_cpu"] = target.choices.get("crossed_products") == "on"
        return cls(packed, notes, Call("crossed_weights", fields))

    def product(self, a: Tensor, c: Tensor) -> Call:
        """Of two matrices with contiguous rows."""
        fields = {"product": packed_product(a, a.strides[0], self.packed, c), "notes": self.notes}
        columns = c.shape[1] if c.covers_buffer else None
        return Call("crossed", fields, columns, takes_row_stride=True)
