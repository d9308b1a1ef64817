"""Computes only the rows that a slice keeps, as when a classifier reads one token.

The nodes before the slice are repeated on those rows alone. The originals stay, for their shapes
and their checks; nothing reads their values, so the work that they stand for is dead code.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.lowering import lower_graph
from omep.compilers.embedded.ops.registry import OMEP
from omep.compilers.embedded.rewrites.row_axes import integers, is_causal, reshaped_rows, row_axes
from omep.compilers.embedded.target import Target
from omep.graph import symbolic as sym
from omep.graph.draft import Draft
from omep.graph.links import Links
from omep.graph.model import Graph, Node
from omep.graph.symbolic import Size

_OPEN_END = 2**31 - 1
_MEASURES = ("Shape", "Size")
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
#: Only these are worth it. Elementwise work before a slice is never done for the other rows anyway.
_COSTLY = re.compile("Attention|Einsum|Gemm|MatMul")


@dataclass(frozen=True)
class _Window:
    """The rows that one Slice or Gather of the model keeps."""

    node: Node
    axis: int
    start: int
    #: ``None`` for a Gather, which takes one row.
    end: int | None

    @property
    def is_last_row(self) -> bool:
        return self.start == -1 and (self.end is None or self.end >= _OPEN_END)


@dataclass(frozen=True)
class _Rows:
    """All that is read of a value: a window's rows of each sequence along an axis."""

    window: _Window
    axis: int
    length: Size
    #: A value and its axis that have the length. It tells where an axis holds several sequences.
    measure: tuple[str, int] = field(compare=False)


@dataclass(frozen=True)
class _Repeat:
    """A node to repeat on fewer rows, and those of its inputs that have rows, by position."""

    node: Node
    rows: _Rows
    inputs: Mapping[int, _Rows]


def drop_unread_rows(graph: Graph, target: Target) -> Graph:
    if not _may_gain(graph):
        return graph
    values = lower_graph(graph, target).values
    draft = Draft(graph)
    chains = _chains(graph, values)
    for node in graph.nodes:
        window, chain = chains.get(node, (None, ()))
        if window and any(_COSTLY.search(repeat.node.op_type) for repeat in chain):
            _Writer(draft, values, window).write(chain)
        else:
            draft.nodes.append(node)
    return draft.finish(graph.outputs)


def _may_gain(graph: Graph) -> bool:
    """Whether a slice is the only reader of a computed value. Most graphs are spared a lowering."""
    links = Links(graph)
    for name, readers in links.readers.items():
        kinds = [kind for kind in map(links.op_type, readers) if kind not in _MEASURES]
        is_computed = name in links.producer and links.op_type(links.producer[name]) != "Shape"
        if kinds in (["Gather"], ["Slice"]) and is_computed and name not in links.outputs:
            return any(_COSTLY.search(node.op_type) for node in graph.nodes)
    return False


def _chains(
    graph: Graph, values: Mapping[str, Tensor]
) -> dict[Node, tuple[_Window, list[_Repeat]]]:
    """For each slice: its window, and the nodes that work only for it, last first."""
    #: What is read of each value, where ``None`` is all of it.
    read: dict[str, _Rows | None] = dict.fromkeys(graph.outputs)
    chains: dict[Node, tuple[_Window, list[_Repeat]]] = {}
    for node in reversed(graph.nodes):
        wanted = [read[name] for name in node.outputs if name in read]
        if not wanted or node.op_type in _MEASURES:
            continue
        inputs: Mapping[int, _Rows] = {}
        rows = wanted[0] if len(set(wanted)) == 1 else None
        if rows and (repeat := _repeat(node, rows, values, graph.opsets.get("", 0))):
            chains[rows.window.node][1].append(repeat)
            inputs = repeat.inputs
        elif window := _window(node, values):
            chains[node] = window, []
            inputs = {0: _rows(window, node.inputs[0], window.axis, values)}
        for position, name in enumerate(node.inputs):
            part = inputs.get(position)
            read[name] = part if read.get(name, part) == part else None
        read.pop("", None)
    return chains


def _rows(window: _Window, name: str, axis: int, values: Mapping[str, Tensor]) -> _Rows:
    return _Rows(window, axis, values[name].shape[axis], (name, axis))


def _window(node: Node, values: Mapping[str, Tensor]) -> _Window | None:
    """If the node keeps a fixed range of at most half the rows along one axis."""
    if node.domain or node.op_type not in ("Gather", "Slice"):
        return None
    x, result = values[node.inputs[0]], values[node.outputs[0]]
    end: Size | None
    if node.op_type == "Gather":
        axis, indices = node.attributes.get("axis", 0) % x.rank, _sizes(node, values, "indices", 1)
        if len(indices) != 1:
            return None
        start, end, kept = indices[0], None, 1
    else:
        changed = [axis for axis in range(x.rank) if x.shape[axis] != result.shape[axis]]
        starts, ends = _sizes(node, values, "starts", 1), _sizes(node, values, "ends", 2)
        axes, steps = integers(node, values, "axes", 3), integers(node, values, "steps", 4)
        if len(changed) != 1 or axes is None or steps is None or {*steps} - {1}:
            return None
        (axis,) = changed
        at = [a % x.rank for a in axes or range(len(starts))].index(axis)
        start, end, kept = starts[at], ends[at], sym.hint(result.shape[axis])
        end = _OPEN_END if end == x.shape[axis] else end
        if not isinstance(end, int):
            return None
    # A model may also compute the last position from the length.
    start = -1 if start == x.shape[axis] - 1 else start
    is_few = 0 < 2 * kept <= sym.hint(x.shape[axis]) and axis < x.rank - 1
    return _Window(node, axis, start, end) if is_few and isinstance(start, int) else None


def _sizes(node: Node, values: Mapping[str, Tensor], name: str, at: int) -> Sequence[Size | None]:
    """A list that older opsets hold as an attribute."""
    return node.attributes.get(name) or values[node.inputs[at]].known_sizes()


def _repeat(node: Node, rows: _Rows, values: Mapping[str, Tensor], opset: int) -> _Repeat | None:
    """``None`` if the node needs other rows in order to compute these."""
    if rows.length == 1 or node.outputs[0] not in values:
        return None
    result = values[node.outputs[0]]
    size = result.shape[rows.axis]
    if node.op_type in _RESHAPES and not node.domain:
        source = node.inputs[0]
        if (found := reshaped_rows(values[source], result, rows.axis, rows.length)) is None:
            return None
        axis, is_merged = found
        before = replace(rows, axis=axis) if is_merged else _rows(rows.window, source, axis, values)
        return _Repeat(node, rows, {0: before})
    if is_causal(node) and rows.window.is_last_row and node.inputs[1] in values:
        # The last query sees every key, if there are as many keys as queries.
        keys = values[node.inputs[1]]
        if keys.rank >= 2 and keys.shape[-2] == size == rows.length:
            flags = ("is_causal", "unidirectional")
            node = replace(node, attributes={**node.attributes, **dict.fromkeys(flags, 0)})
    axes = row_axes(node, values, rows.axis, opset)
    if size == rows.length:
        inputs = {i: _rows(rows.window, node.inputs[i], axis, values) for i, axis in axes.items()}
    elif all(values[node.inputs[i]].shape[axis] == size for i, axis in axes.items()):
        inputs = {i: replace(rows, axis=axis) for i, axis in axes.items()}
    else:
        return None
    return _Repeat(node, rows, inputs) if inputs else None


class _Writer:
    """Appends one slice, and after it the nodes that compute its result from few rows."""

    def __init__(self, draft: Draft, values: Mapping[str, Tensor], window: _Window) -> None:
        self._draft, self._values, self._window = draft, values, window
        self._few: dict[tuple[str, _Rows], str] = {}

    def write(self, chain: Sequence[_Repeat]) -> None:
        draft, window = self._draft, self._window
        slicer, (result,) = window.node, window.node.outputs
        unread = draft.new_value(result, None)
        draft.nodes.append(replace(slicer, outputs=(unread,)))
        for repeat in reversed(chain):
            self._write_repeat(repeat)
        few = self._taken(
            slicer.inputs[0], _rows(window, slicer.inputs[0], window.axis, self._values)
        )
        shape = draft.add(slicer, "Shape", [unread], draft.new_value(result, None))
        draft.add(slicer, "Reshape", [few, shape], result, allowzero=1)

    def _write_repeat(self, repeat: _Repeat) -> None:
        node, rows = repeat.node, repeat.rows
        inputs = tuple(
            self._taken(name, repeat.inputs[position]) if position in repeat.inputs else name
            for position, name in enumerate(node.inputs)
        )
        outputs = tuple(name and self._draft.new_value(name, None) for name in node.outputs)
        self._few |= {(old, rows): new for old, new in zip(node.outputs, outputs, strict=True)}
        if node.op_type in _RESHAPES:
            merged = repeat.inputs[0].axis + 1 if self._is_merged(node.outputs[0], rows) else None
            self._add(
                "ReshapeRows", inputs[0], node.outputs[0], outputs[0], axis=rows.axis, merged=merged
            )
        else:
            self._draft.nodes.append(replace(node, inputs=inputs, outputs=outputs))

    def _taken(self, name: str, rows: _Rows) -> str:
        if (name, rows) not in self._few:
            few = self._few[name, rows] = self._draft.new_value(name, None)
            measure, axis = rows.measure if self._is_merged(name, rows) else (name, None)
            self._add("TakeRows", name, measure, few, axis=rows.axis, length_axis=axis)
        return self._few[name, rows]

    def _is_merged(self, name: str, rows: _Rows) -> bool:
        return self._values[name].shape[rows.axis] != rows.length

    def _add(self, op_type: str, x: str, like: str, result: str, **attributes: int | None) -> None:
        window = self._window
        bounds = window.axis, window.start, window.end
        inputs = x, like, window.node.inputs[0]
        self._draft.add(
            window.node, op_type, inputs, result, domain=OMEP, window=bounds, **attributes
        )
