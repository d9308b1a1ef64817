"""Running sums and products."""

from __future__ import annotations

from collections.abc import Callable

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.calls import Out
from omep.compilers.embedded.ir.tensor import Tensor, empty
from omep.compilers.embedded.kernels.misc.calls import Scan
from omep.compilers.embedded.ops.math.elementwise import WIDE_NUMBERS
from omep.compilers.embedded.ops.registry import Operation, Reads, operator
from omep.graph import symbolic as sym
from omep.graph.symbolic import Size


@operator("CumSum", "CumProd", reads=Reads.MEMORY)
def lower_scan(b: Builder, op: Operation) -> Tensor:
    op.require_types(*WIDE_NUMBERS)
    if op[1].count != 1:
        raise UnsupportedError("there is not exactly one axis")
    x, (axis,) = b.dense(op[0]), b.sizes(op[1])
    fits = sym.less(-x.rank - 1, axis) * sym.less(axis, x.rank)
    b.require(fits, "axis {} does not fit rank {}", axis, x.rank)
    axis = sym.select(sym.less(axis, 0), axis + x.rank, axis)

    def span(holds: Callable[[int], Size]) -> Size:
        return sym.product(sym.select(holds(i), size, 1) for i, size in enumerate(x.shape))

    inner = span(lambda i: sym.less(axis, i))
    if inner != 1:
        # ORT adds to the row before. Here the totals have a place of their own, to be float64.
        b.expect_loss(x, 1)
    result = empty(x.dtype, x.shape)
    b.emit(
        Scan(
            to=Out(result),
            from_=x,
            outer=span(lambda i: sym.less(i, axis)),
            length=span(lambda i: sym.equal(i, axis)),
            inner=inner,
            element_bytes=x.dtype.numpy.itemsize,
            is_float=x.dtype.is_float,
            multiplies=op.type == "CumProd",
            is_reversed=bool(op.attribute("reverse", 0)),
            is_exclusive=bool(op.attribute("exclusive", 0)),
        )
    )
    return result
