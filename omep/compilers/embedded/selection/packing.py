"""Lays the operands of a GEMM out for its microkernel."""

from __future__ import annotations

import functools

from omep.compilers.embedded.builder import Builder
from omep.compilers.embedded.ir.arithmetic import cast, compute
from omep.compilers.embedded.ir.steps import MatMul, sizes_of
from omep.compilers.embedded.ir.tensor import Tensor, empty
from omep.compilers.embedded.kernels.gemm.calls import Pack
from omep.graph import symbolic as sym
from omep.graph.model import DType
from omep.graph.symbolic import Size

#: The types that kernels load as float32, by their names in C.
C_FLOATS = {DType.FLOAT32: "f32", DType.FLOAT16: "f16", DType.BFLOAT16: "bf16"}


def shared_matrix(step: MatMul) -> Tensor | None:
    """The values of B, if the whole batch has the same."""
    values = step.b.values
    if not values.expr.axes.isdisjoint(range(values.rank - 2)):
        return None
    return values.permuted([values.rank - 2, values.rank - 1])


def has_constant_matrix(b: Builder, step: MatMul) -> bool:
    """Whether B can be packed once, when the session is made."""
    matrix = shared_matrix(step)
    return matrix is not None and not sym.atoms_in(sizes_of(matrix)) and b.is_constant(matrix)


def as_rows(b: Builder, a: Tensor, target: Tensor) -> Tensor:
    """A in memory, with contiguous rows and the target's batch axes."""
    a = b.contiguous_along(a, -1)
    if a.rank == target.rank:
        return a
    return b.contiguous_along(b.reshape(a, (target.shape[0], a.shape[-1])), -1)


def with_unit_stride(b: Builder, matrices: Tensor) -> Tensor:
    """A view whose rows or columns are contiguous."""
    matrices = b.in_memory(matrices)
    return matrices if matrices.has_unit_stride(-2) else b.contiguous_along(matrices, -1)


def with_contiguous_rows(b: Builder, x: Tensor) -> Tensor:
    """Axes along which it is broadcast are not copied."""
    if x.has_unit_stride(-1):
        return x
    shape = (*x.part(x.expr).shape[:-1], x.shape[-1])
    return Tensor(x.shape, b.once(Builder.copy, Tensor(shape, x.expr)).expr)


def _pack(b: Builder, matrix: Tensor, panel: int) -> Tensor:
    k, n = matrix.shape
    packed = empty(matrix.dtype, (sym.ceildiv(n, panel), k, panel))
    if matrix.dtype.bits == 32 and panel == b.target.panel:
        b.emit(Pack.of(packed, with_unit_stride(b, matrix)))
        return packed
    whole = sym.floordiv(n, panel)
    if whole != 0:
        panels = matrix.restrided((whole, k, panel), lambda old: (old[1] * panel, *old))
        b.store(packed.sliced(0, 0, whole), panels)
    if (rest := n - whole * panel) != 0:
        last = b.padded(matrix.sliced(1, whole * panel, rest), [(0, 0), (0, panel - rest)])
        place = packed.sliced(0, whole, packed.shape[0] - whole)
        b.store(place, last.broadcast_to(place.shape))
    return packed


def packed_panels(b: Builder, matrix: Tensor, panel: int | None = None) -> Tensor:
    """A matrix as (panels, K, the panel's width), padded with zeros."""
    return b.once(_pack, matrix, panel or b.target.panel)


def _spare(b: Builder, depth: Size, bits: int) -> Size:
    step = b.target.step_bytes * 8 // bits
    return sym.ceildiv(depth, step) * step - depth


def rows_of_words(b: Builder, a: Tensor) -> Tensor:
    """A narrow A as a dense matrix, with zeros that fill up each row's last step."""
    a = b.padded(a, [*[(0, 0)] * (a.rank - 1), (0, _spare(b, a.shape[-1], a.dtype.bits))])
    return b.dense(b.reshape(a, (sym.product(a.shape[:-1]), a.shape[-1])))


def joined_in_words(values: Tensor, bits: int, group: int | None = None) -> Tensor:
    """Neighbours along the first axis share a word. They are int32 that fit so many bits."""
    group = group or 32 // bits
    words = sym.floordiv(values.shape[0], group)
    parts = (
        values.sliced(0, i, words, group).map("and", 2**bits - 1).map("shift_left", i * bits)
        for i in range(group)
    )
    joined = functools.reduce(functools.partial(compute, "or"), (part.expr for part in parts))
    return Tensor((words, *values.shape[1:]), joined)


def _packed_in_pairs(b: Builder, words: Tensor) -> Tensor:
    steps, n = sym.floordiv(words.shape[0], 2), words.shape[1]
    pairs = words.restrided((steps, n, 2), lambda old: (2 * old[0], old[1], old[0]))
    return packed_panels(b, b.reshape(pairs, (steps, 2 * n)), 2 * b.target.panel)


def _in_whole_steps(b: Builder, matrix: Tensor, bits: int) -> Tensor:
    """B with rows of zeros that fill up its last step, for an A of so many bits."""
    spare = _spare(b, matrix.shape[0], bits)
    return matrix if spare == 0 else b.once(Builder.padded, matrix, ((0, spare), (0, 0)))


def packed_words(b: Builder, matrix: Tensor, bits: int) -> Tensor:
    """Packs a B of integers that fit so many bits. Neighbours along K share a step."""
    matrix = Tensor(matrix.shape, cast(matrix.expr, DType.INT32))
    words = joined_in_words(_in_whole_steps(b, matrix, bits), bits)
    return b.once(_packed_in_pairs, words) if b.target.step_bytes == 8 else packed_panels(b, words)


def packed_byte_pairs(b: Builder, matrix: Tensor) -> Tensor:
    """Packs a B of int32 that fit a byte, with two neighbours along K in each uint16."""
    pairs = joined_in_words(_in_whole_steps(b, matrix, 16), 8, 2)
    return packed_panels(b, Tensor(pairs.shape, cast(pairs.expr, DType.UINT16)))
