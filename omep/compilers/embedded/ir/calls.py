"""Arguments that several tuned kernels take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from omep.compilers.embedded.ir.expr import Strided
from omep.compilers.embedded.ir.steps import Call, Epilogue, Out
from omep.compilers.embedded.ir.tensor import Tensor, empty
from omep.graph import symbolic as sym
from omep.graph.symbolic import Size

#: With no more columns than this, dot products beat a mostly empty register tile.
FEW_COLUMNS = 3


def batch_map(sizes: Sequence[Size], strides: Sequence[Size]) -> dict[str, Any]:
    """An ``omep_batch``."""
    offsets = Tensor(tuple(sizes), Strided(0, tuple(strides), 0))
    merged = offsets.regrouped(offsets.merged_shape(range(offsets.rank)))
    assert isinstance(merged.expr, Strided)
    return {"rank": merged.rank, "sizes": merged.shape, "strides": merged.expr.strides}


def batch_field(matrices: Tensor) -> dict[str, Any]:
    """The ``omep_batch`` of a view whose last two axes are a matrix."""
    return batch_map(matrices.shape[:-2], matrices.strides[:-2])


def unit_strides(matrices: Tensor) -> tuple[Size, Size]:
    """The strides of the last two axes, with 1 for an axis of size 1."""
    row, column = (1 if matrices.shape[a] == 1 else matrices.strides[a] for a in (-2, -1))
    return row, column


def pack(matrix: Tensor, panel: int) -> tuple[Tensor, Call]:
    """A 2-D view with one unit stride as ``kernels/gemm/pack.h`` lays it out, and the step."""
    depth, columns = matrix.shape
    packed = empty(matrix.dtype, (sym.ceildiv(columns, panel), depth, panel))
    row, column = unit_strides(matrix)
    fields = {"to": Out(packed), "from": matrix, "row": row, "column": column}
    return packed, Call("pack", fields | {"depth": depth, "columns": columns})


def packed_product(a: Tensor, a_row: Size, packed: Tensor, c: Tensor) -> dict[str, Any]:
    """The ``omep_gemm_args`` that fill a matrix. ``a_row`` counts 32-bit words."""
    rows, columns = c.shape
    fields: dict[str, Any] = {"batches": 1, "rows": rows, "columns": columns}
    fields |= {"depth": packed.shape[1], "a": a, "a_row": a_row, "b": packed, "b_is_packed": True}
    return fields | {"c": Out(c), "c_row": c.strides[0]}


def epilogue(value: Tensor, target: Tensor | None = None) -> Epilogue:
    """With as few row axes as can be."""
    shape = [*value.merged_shape(range(value.rank - 1), target or value), value.shape[-1]]
    return Epilogue(value.regrouped(shape), target and target.regrouped(shape))
