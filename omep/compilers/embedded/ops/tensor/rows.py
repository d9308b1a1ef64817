"""The operators that ``rewrites/drop_unread_rows.py`` puts in a graph. No model has them.

Their last input is the tensor that the model slices, and they read only its shape. The attribute
``window`` has the axis of that slice, its start, and its end or ``None`` for a Gather's one index.
"""

from __future__ import annotations

from omep.compilers.embedded.builder import Builder
from omep.compilers.embedded.ir.tensor import Tensor, replaced
from omep.compilers.embedded.ops.registry import OMEP, Operation, operator
from omep.compilers.embedded.ops.tensor.slicing import slice_axis
from omep.graph import symbolic as sym
from omep.graph.model import HALVES


def _in_window(op: Operation, x: Tensor, axis: int) -> Tensor:
    _, start, end = op.attribute("window")
    if end is None:
        # The model's own Gather has checked the index.
        return x.sliced(axis, start if start >= 0 else x.shape[axis] + start, 1)
    return slice_axis(x, axis, start, end, 1)


@operator("TakeRows", domain=OMEP, accepts=HALVES)
def lower_take_rows(b: Builder, op: Operation) -> Tensor:
    """The window's rows of input 0, along ``axis``, which may turn out to be broadcast.

    With ``length_axis``, the axis holds sequences end to end, each as long as that axis of input 1.
    """
    x, axis, whole = op[0], op.attribute("axis"), op[2].shape[op.attribute("window")[0]]
    if (length_axis := op.attribute("length_axis")) is None:
        fits = sym.either(sym.equal(x.shape[axis], 1), sym.equal(x.shape[axis], whole))
        b.require(fits, "cannot broadcast size {} to size {}", x.shape[axis], whole)
        return _in_window(op, x.broadcast_to(replaced(x.shape, axis, whole)), axis)
    length, before, after = op[1].shape[length_axis], x.shape[:axis], x.shape[axis + 1 :]
    count = sym.floordiv(x.shape[axis], length)
    apart = b.reshape(x, (*before, count, length, *after))
    rows = _in_window(op, apart.broadcast_to((*before, count, whole, *after)), axis + 1)
    return b.reshape(rows, (*before, count * rows.shape[axis + 1], *after))


@operator("ReshapeRows", domain=OMEP, accepts=HALVES)
def lower_reshape_rows(b: Builder, op: Operation) -> Tensor:
    """Input 0 in the shape of input 1, but with only the window's rows along ``axis``.

    With ``merged``, that many leading axes of input 0 become the one axis.
    """
    axis, sliced = op.attribute("axis"), op.attribute("window")[0]
    merged = op.attribute("merged")
    size = (
        sym.product(op[0].shape[:merged]) if merged else _in_window(op, op[2], sliced).shape[sliced]
    )
    return b.reshape(op[0], replaced(op[1].shape, axis, size))
