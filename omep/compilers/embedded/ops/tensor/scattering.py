"""Operators that write at indices. Every index is checked before any is used."""

from __future__ import annotations

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import compute, from_size
from omep.compilers.embedded.ir.calls import Out
from omep.compilers.embedded.ir.expr import Strided
from omep.compilers.embedded.ir.tensor import Tensor, replaced
from omep.compilers.embedded.kernels.misc.calls import SCATTER_MODES, Scatter
from omep.compilers.embedded.ops.math.elementwise import WIDE_NUMBERS
from omep.compilers.embedded.ops.registry import Operation, Reads, operator
from omep.compilers.embedded.ops.tensor.gathering import (
    checked_indices,
    require_within,
    tuple_offsets,
)
from omep.graph import symbolic as sym
from omep.graph.model import HALVES
from omep.graph.symbolic import Size


def _scatter(b: Builder, op: Operation, result: Tensor, offsets: Tensor, run_length: Size) -> None:
    reduction = op.attribute("reduction", "none")
    if reduction not in SCATTER_MODES:
        raise UnsupportedError("the reduction is not supported")
    if reduction != "none":
        op.require_types(*WIDE_NUMBERS)
    b.emit(
        Scatter(
            to=Out(result),
            offsets=b.dense(offsets),
            updates=b.dense(op[2]),
            runs=offsets.count,
            run_length=run_length,
            mode=SCATTER_MODES[reduction],
            element_bytes=result.dtype.numpy.itemsize,
            is_float=result.dtype.is_float,
        )
    )
    result.buffer.known.clear()


def _require_updates(b: Builder, updates: Tensor, shape: tuple[Size, ...]) -> None:
    if updates.rank != len(shape):
        raise UnsupportedError("the rank of the updates does not fit")
    for have, want in zip(updates.shape, shape, strict=True):
        b.require_equal(have, want, "the sizes of updates and indices", argument=True)


@operator("ScatterND", reads=Reads.MEMORY, accepts=HALVES)
def lower_scatter_nd(b: Builder, op: Operation) -> Tensor:
    data, indices = op[0], op[1]
    depth = indices.shape[-1] if indices.rank else None
    if not isinstance(depth, int) or not 0 < depth <= data.rank:
        raise UnsupportedError("the length of an index is not static, or exceeds the rank")
    _require_updates(b, op[2], (*indices.shape[:-1], *data.shape[depth:]))
    result = b.copy(data)
    offsets = tuple_offsets(b, result, indices, range(depth))
    _scatter(b, op, result, offsets, sym.product(data.shape[depth:]))
    return result


@operator("ScatterElements", "Scatter", reads=Reads.MEMORY, accepts=HALVES)
def lower_scatter_elements(b: Builder, op: Operation) -> Tensor:
    data = op[0]
    axis = op.axis(data.rank, 0)
    require_within(b, op[1], data, axis)
    _require_updates(b, op[2], op[1].shape)
    result = b.copy(data)
    indices = checked_indices(b, op[1], data.shape[axis])
    corner = Tensor(data.shape, Strided(0, result.strides, 0))
    corner = corner.restrided(indices.shape, lambda strides: replaced(strides, axis, 0))
    along = compute("mul", indices.expr, from_size(result.strides[axis]))
    _scatter(b, op, result, corner.map("add", along), 1)
    return result
