"""Prints a program as text, for people and for tests. docs/architecture.md has the notation."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable
from typing import Any

from omep.compilers.embedded.ir.calls import Batch, Call, Epilogue, Out, Struct
from omep.compilers.embedded.ir.expr import (
    Buffer,
    Compute,
    Const,
    Expr,
    Load,
    Reduce,
    Scalar,
    Strided,
    walk,
)
from omep.compilers.embedded.ir.steps import Check, Loop, Program, Step
from omep.compilers.embedded.ir.symbols import DIM, RANK, READ
from omep.compilers.embedded.ir.tensor import Tensor
from omep.graph.model import DType
from omep.graph.symbolic import Atom, Size, Sym

_SYMBOLS = {DIM: "in{}.dim{}", RANK: "in{}.rank", READ: "read{}"}


def format_program(program: Program) -> str:
    printer = _Printer(program)
    sections = {"prepare": program.preparation, "run": program.steps}
    lines = []
    for title, steps in sections.items():
        lines += [f"{title}:"] * bool(steps)
        lines += (f"  {line}" for step in steps for line in printer.step(step))
    return "\n".join(lines) + "\n"


def _size(size: Size | Atom) -> str:
    if isinstance(size, Atom):
        if size.is_too_long_to_print:
            return repr(size)
        operands = [*map(_size, size.args)]
        symbol = _SYMBOLS.get(size.op)
        return symbol.format(*operands) if symbol else f"{size.op}({', '.join(operands)})"
    if isinstance(size, int):
        return str(int(size))
    terms = (
        ("-" if scale < 0 else "+")
        + "*".join([str(abs(scale))] * (abs(scale) != 1 or not atoms) + [*map(_size, atoms)])
        for atoms, scale in size.terms
    )
    return "".join(terms).removeprefix("+")


def _sizes(sizes: Iterable[Size]) -> str:
    return f"[{', '.join(map(_size, sizes))}]"


class _Printer:
    def __init__(self, program: Program) -> None:
        self.names = {buffer: f"out{position}" for position, buffer in enumerate(program.outputs)}
        self.temporaries = 0

    def step(self, step: Step) -> list[str]:
        match step:
            case Check():
                return [f"check {_size(step.condition)}  # {step.message}"]
            case Loop():
                target = f"{self.value(step.target)}: {step.target.dtype.label}"
                return [f"loop {target} = {self.expression(step.value.expr)}"]
            case Call():
                title, fields = f"call {step.kernel}", step.members()
            case _:
                title, fields = type(step).__name__.lower(), self.fields(step)
        return [title, *(f"  {name} = {self.value(value)}" for name, value in fields.items())]

    @staticmethod
    def fields(record: Any) -> dict[str, Any]:
        """Those of a dataclass that are not at their defaults."""
        pairs = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
        return {field.name: value for field, value in pairs if value != field.default}

    def value(self, value: Any) -> str:
        match value:
            case Tensor():
                return f"{self.expression(value.expr)} over {_sizes(value.shape)}"
            case Out():
                return self.value(value.tensor)
            case Epilogue():
                target = f"{self.expression(value.target.expr)} = " if value.target else ""
                return target + self.value(value.value)
            case Batch():
                return f"{_sizes(value.sizes)} by {_sizes(value.strides)}"
            case DType():
                return value.label
            case Sym():
                return _size(value)
            case Expr():
                return self.expression(value)
            case tuple():
                return f"[{', '.join(map(self.value, value))}]"
        if not dataclasses.is_dataclass(value):
            return str(value)
        fields = value.members() if isinstance(value, Struct) else self.fields(value)
        return f"{{{', '.join(f'{name}: {self.value(x)}' for name, x in fields.items())}}}"

    def buffer(self, buffer: Buffer) -> str:
        if buffer.input is not None:
            return f"in{buffer.input}"
        if buffer.weight is not None:
            return f"w{buffer.weight}"
        if buffer not in self.names:
            self.names[buffer] = f"t{self.temporaries}"
            self.temporaries += 1
        return self.names[buffer]

    def expression(self, expr: Expr) -> str:
        """A part that is used twice gets a name, so that the text stays as small as the graph."""
        nodes = list(walk(expr))
        uses = Counter(child for node in nodes for child in node.children)
        texts: dict[Expr, str] = {}
        named: list[str] = []
        for node in nodes:
            texts[node] = self.node(node, [texts[child] for child in node.children])
            if uses[node] > 1 and isinstance(node, Compute | Reduce):
                named.append(f"%{len(named)} = {texts[node]}")
                texts[node] = f"%{len(named) - 1}"
        return texts[expr] + (f" where {'; '.join(named)}" if named else "")

    def node(self, node: Expr, operands: list[str]) -> str:
        match node:
            case Const():
                return f"{node.value:g}" if node.dtype.is_float else str(node.value)
            case Scalar():
                return _size(node.size)
            case Strided():
                indices = [*(f"i{axis}" for axis in range(len(node.strides))), "r"]
                pairs = zip(indices, (*node.strides, node.inner), strict=True)
                terms = [i if s == 1 else f"{i}*{self.factor(s)}" for i, s in pairs if s != 0]
                return " + ".join(terms + [_size(node.offset)] * (node.offset != 0)) or "0"
            case Load():
                return f"{self.buffer(node.buffer)}[{' + '.join(operands)}]"
            case Reduce():
                return f"reduce_{node.op}(r < {_size(node.extent)}: {operands[0]})"
            case Compute():
                name = node.dtype.label if node.op == "cast" else node.op
                return f"{name}({', '.join(operands)})"
        return type(node).__name__.lower()

    @staticmethod
    def factor(size: Size) -> str:
        return f"({_size(size)})" if isinstance(size, Sym) and len(size.terms) > 1 else _size(size)
