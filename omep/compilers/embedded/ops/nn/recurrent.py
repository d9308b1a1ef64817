"""LSTM and GRU. One product covers the inputs of all steps, and a kernel then runs the steps."""

from __future__ import annotations

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import compute, constant, from_size
from omep.compilers.embedded.ir.calls import Out
from omep.compilers.embedded.ir.tensor import Shape, Tensor, empty, position
from omep.compilers.embedded.kernels.misc.calls import Recurrent
from omep.compilers.embedded.ops.linalg.matmul import matmul
from omep.compilers.embedded.ops.registry import Operation, Reads, operator
from omep.compilers.embedded.selection.packing import packed_panels
from omep.graph import symbolic as sym
from omep.graph.model import DType
from omep.graph.symbolic import Size

_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"]}
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}

#: Microseconds saved on each gate of each step.
_GATE_GAIN = 5e-4


def _input(b: Builder, op: Operation, at: int, shape: Shape) -> Tensor:
    """Checked against its shape, and zeros if it is left out."""
    tensor = op.optional(at) or Tensor(shape, constant(DType.FLOAT32, 0))
    if tensor.rank != len(shape):
        raise UnsupportedError(f"input {at} has the wrong rank")
    for have, want in zip(tensor.shape, shape, strict=True):
        b.require_equal(have, want, f"the actual and the expected size of input {at}")
    return tensor.restrided(shape, lambda strides: strides)


def _of_direction(x: Tensor, direction: int, axis: int = 0) -> Tensor:
    return x.sliced(axis, direction, 1).permuted([a for a in range(x.rank) if a != axis])


def _packed(b: Builder, weights: Tensor) -> Tensor:
    return packed_panels(b, b.dense(weights).swapped(0, 1))


def _directions(op: Operation) -> list[bool]:
    directions = _DIRECTIONS.get(op.attribute("direction", "forward"))
    usual = _ACTIVATIONS[op.type] * len(directions or ())
    if not directions or [name.lower() for name in op.attribute("activations") or usual] != usual:
        raise UnsupportedError("the direction or the activations are not the usual ones")
    for name in ("clip", "input_forget", "layout"):
        if op.attribute(name):
            raise UnsupportedError(f"the attribute {name} is not supported")
    return directions


def _lengths(b: Builder, op: Operation) -> Tensor | None:
    if op.optional(4) is None:
        return None
    steps, batch, _ = op[0].shape
    lengths = b.dense(_input(b, op, 4, (batch,)))
    is_short = compute("less_equal", lengths.expr, from_size(steps, DType.INT32))
    is_valid = lengths.map("less", 0).map("not").map("and", is_short)
    b.require_all(is_valid, "a sequence's length is not within [0, {}]", steps, argument=True)
    return lengths


def _longest(b: Builder, lengths: Tensor, steps: Size) -> Size:
    (longest,) = b.sizes(b.reduce("max", lengths, [0]))
    return sym.minimum(sym.maximum(longest, 0), steps)


@operator("LSTM", "GRU", reads=Reads.MEMORY)
def lower_recurrent(b: Builder, op: Operation) -> list[Tensor]:
    op.require_types(DType.FLOAT32)
    directions, hidden = _directions(op), op.attribute("hidden_size")
    if op[0].rank != 3 or not hidden or hidden < 0:
        raise UnsupportedError("the input's rank is not 3, or hidden_size is missing")
    is_lstm, x, count = op.type == "LSTM", b.dense(op[0]), len(directions)
    (steps, batch, features), width = x.shape, (4 if is_lstm else 3) * hidden
    weights = _input(b, op, 1, (count, width, features))
    recurrence = _input(b, op, 2, (count, width, hidden))
    biases, lengths = _input(b, op, 3, (count, 2 * width)), _lengths(b, op)
    longest = steps if lengths is None else _longest(b, lengths, steps)
    firsts = [_input(b, op, at, (count, batch, hidden)) for at in ((5, 6) if is_lstm else (5,))]
    lasts = [empty(x.dtype, first.shape) for first in firsts]
    out = empty(x.dtype, (steps, count, batch, hidden))
    b.gain += sym.hint(out.count) * 4 * _GATE_GAIN

    for direction, is_reversed in enumerate(directions):
        first_state, *first_cell = (b.dense(_of_direction(x, direction)) for x in firsts)
        state, *cell = (Out(_of_direction(last, direction)) for last in lasts)
        bias, own = _of_direction(biases, direction), _of_direction(recurrence, direction)
        state_bias = bias.sliced(0, width, width)
        peepholes = bias_before_reset = None
        if is_lstm and op.optional(7) is not None:
            peepholes = b.dense(_of_direction(_input(b, op, 7, (count, 3 * hidden)), direction))
        if not is_lstm and op.attribute("linear_before_reset", 0):
            bias_before_reset = b.dense(state_bias.sliced(0, 2 * hidden, hidden))
            is_gate = position((width,), 0).map("less", 2 * hidden)
            state_bias = is_gate.map("where", state_bias.expr, 0)
        total_bias = b.in_memory(bias.sliced(0, 0, width).map("add", state_bias.expr))
        inputs = matmul(b, x.sliced(0, 0, longest), _of_direction(weights, direction).swapped(0, 1))
        call = Recurrent(
            steps=steps,
            longest=longest,
            batch=batch,
            hidden=hidden,
            is_reversed=is_reversed,
            inputs=b.dense(inputs.map("add", total_bias.broadcast_to(inputs.shape).expr)),
            weights=_packed(b, own if is_lstm else own.sliced(0, 0, 2 * hidden)),
            candidate_weights=None if is_lstm else _packed(b, own.sliced(0, 2 * hidden, hidden)),
            lengths=lengths,
            first_state=first_state,
            first_cell=first_cell[0] if is_lstm else None,
            state=state,
            cell=cell[0] if is_lstm else None,
            out=Out(_of_direction(out, direction, 1)),
            out_step=out.strides[0],
            peepholes=peepholes,
            bias_before_reset=bias_before_reset,
        )
        b.emit(call)
    return [out, *lasts]
