"""Einstein sums, as a chain of matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.ops.linalg.matmul import matmul
from omep.compilers.embedded.ops.math.elementwise import WIDE_NUMBERS
from omep.compilers.embedded.ops.registry import Operation, Reads, operator
from omep.graph import symbolic as sym

#: A letter, or the negative number of an axis under the ellipsis.
Label = str | int


@dataclass(frozen=True)
class _Term:
    tensor: Tensor
    labels: list[Label]

    def permuted(self, labels: Sequence[Label]) -> Tensor:
        """With size 1 for a label that it lacks."""
        places = {label: axis for axis, label in enumerate(self.labels)}
        return self.tensor.permuted([places.get(label) for label in labels])


def _labels(text: str, rank: int) -> list[Label]:
    before, dots, after = text.partition("...")
    spanned = rank - len(before + after)
    if not all(map(str.isalpha, before + after)) or spanned < 0 or (spanned and not dots):
        raise UnsupportedError("the equation does not fit the ranks")
    return [*before, *range(-spanned, 0), *after]


def _result_labels(text: str | None, operands: list[list[Label]]) -> list[Label]:
    used = [label for labels in operands for label in labels]
    spanned = len({label for label in used if isinstance(label, int)})
    if text is None:
        once = sorted(label for label in used if isinstance(label, str) and used.count(label) == 1)
        return [*range(-spanned, 0), *once]
    result = _labels(text, len(text.replace("...", "")) + spanned)
    if len(set(result)) < len(result) or not set(result) <= set(used):
        raise UnsupportedError("the result's labels repeat, or are no operand's")
    return result


def parse_equation(text: str, operands: Sequence[Tensor]) -> tuple[list[list[Label]], list[Label]]:
    """The labels of each operand's axes, and those of the result's."""
    sources, arrow, result = text.replace(" ", "").partition("->")
    if sources.count(",") + 1 != len(operands):
        raise UnsupportedError("the equation does not fit the operands")
    used = [_labels(part, x.rank) for part, x in zip(sources.split(","), operands, strict=True)]
    return used, _result_labels(result if arrow else None, used)


def _diagonal(b: Builder, x: Tensor, labels: list[Label]) -> _Term:
    distinct = list(dict.fromkeys(labels))
    groups = [[axis for axis, other in enumerate(labels) if other == label] for label in distinct]
    for first, *others in groups:
        for axis in others:
            b.require_equal(x.shape[first], x.shape[axis], "the sizes of a diagonal")
    shape = [x.shape[group[0]] for group in groups]
    return _Term(x.restrided(shape, lambda old: (sum(old[a] for a in g) for g in groups)), distinct)


def _summed(b: Builder, term: _Term, wanted: Sequence[Label]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in wanted]
    kept = [label for label in term.labels if label in wanted]
    return _Term(_Term(b.reduce("add", term.tensor, axes), term.labels).permuted(kept), kept)


def _product(b: Builder, left: _Term, right: _Term, wanted: Sequence[Label]) -> _Term:
    left = _summed(b, left, [*wanted, *right.labels])
    right = _summed(b, right, [*wanted, *left.labels])
    batch = [label for label in left.labels if label in right.labels and label in wanted]
    inner = [label for label in left.labels if label not in wanted]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    labels = [*batch, *rows, *columns]
    if not inner:
        x, y = left.permuted(labels), right.permuted(labels)
        shape = b.broadcast_shape(x.shape, y.shape)
        return _Term(x.broadcast_to(shape).map("mul", y.broadcast_to(shape).expr), labels)

    depth = b.broadcast_shape(left.permuted(inner).shape, right.permuted(inner).shape)
    height, width = left.permuted(rows).shape, right.permuted(columns).shape

    def matrices(term: _Term, own: list[Label]) -> Tensor:
        x = term.permuted([*batch, *own, *inner])
        outer, across = x.shape[: len(batch)], x.shape[len(batch) : len(batch) + len(own)]
        x = x.broadcast_to((*outer, *across, *depth))
        return b.reshape(x, (*outer, sym.product(across), sym.product(depth)))

    flat = matmul(b, matrices(left, rows), matrices(right, columns).swapped(-1, -2))
    return _Term(b.reshape(flat, (*flat.shape[:-2], *height, *width)), labels)


@operator("Einsum", reads=Reads.MEMORY)
def lower_einsum(b: Builder, op: Operation) -> Tensor:
    op.require_types(*WIDE_NUMBERS)
    used, wanted = parse_equation(op.attribute("equation", ""), op.present)
    terms = [_diagonal(b, x, labels) for x, labels in zip(op.present, used, strict=True)]
    total = terms.pop(0)
    while terms:
        term = terms.pop(0)
        total = _product(b, total, term, [*wanted, *(x for later in terms for x in later.labels)])
    return _summed(b, total, wanted).permuted(wanted)
