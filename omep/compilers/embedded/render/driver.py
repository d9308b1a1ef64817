"""Prints the functions that run a program's steps in order, and manage its memory."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from omep.compilers.embedded.ir.arithmetic import cost
from omep.compilers.embedded.ir.calls import Call, Epilogue, Out, Struct
from omep.compilers.embedded.ir.expr import Buffer, Reduce, loads, walk
from omep.compilers.embedded.ir.steps import Check, Loop, Read, Step
from omep.compilers.embedded.ir.symbols import DIM, RANK
from omep.compilers.embedded.ir.tensor import Shape, Tensor
from omep.compilers.embedded.ir.update import InPlaceCall
from omep.compilers.embedded.render.loops import Address, render_loop, takes_whole_rows
from omep.compilers.embedded.render.vocabulary import element_type, indented, integer, real
from omep.graph import symbolic as sym
from omep.graph.substitution import innermost_first
from omep.graph.symbolic import Atom, Size

#: Steps to a C function. Each step's arguments take stack until its function returns.
_STEPS_PER_PART = 32

_ATOMS = {
    RANK: "inputs[{0}].rank",
    DIM: "inputs[{0}].shape[{1}]",
    "floordiv": "omep_floordiv({0}, {1})",
    "truncdiv": "omep_truncdiv({0}, {1})",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "less": "{0} < {1}",
    "unequal": "{0} != {1}",
    "select": "{0} ? {1} : {2}",
    "broadcast": "omep_broadcast({count}, {array})",
    "fits": "omep_fits({count}, {array})",
}


class Driver:
    """Sizes live in ``s``, and buffers in ``b`` or, if they outlast the call, ``kept``."""

    def __init__(
        self,
        loop_names: dict[str, str],
        lanes: int,
        given: Mapping[Buffer, str],
        kept: Mapping[Buffer, int],
        outputs: Mapping[Buffer, Shape],
    ) -> None:
        #: Each distinct loop's function name, by its body. Drivers of one library share it.
        self.loop_names, self.lanes = loop_names, lanes
        self.kept, self.outputs = kept, outputs
        self.buffers = dict(given)
        self.sizes: dict[Size | Atom, str] = {}
        self.lines: list[str] = []

    def function(self, name: str, steps: Sequence[Step]) -> str:
        """``static int name(rt, kept, inputs)``."""
        last_use = {buffer: step for step in steps for buffer in (*step.reads(), *step.writes())}
        parts = []
        for first in range(0, len(steps), _STEPS_PER_PART):
            self.lines = []
            for step in steps[first : first + _STEPS_PER_PART]:
                self.step(step)
                for buffer in dict.fromkeys((*step.reads(), *step.writes())):
                    is_scratch = self.buffers[buffer].startswith("b[")
                    if is_scratch and last_use[buffer] is step and buffer not in self.outputs:
                        self.lines.append(f"rt->release(rt, {self.buffers[buffer]});")
            parts.append(self.lines)

        text = []
        for number, lines in enumerate(parts):
            text += [
                f"DRIVER_PART({name}_{number}) {{",
                *indented([*lines, "return OMEP_OK;"]),
                "}",
            ]
        body = [f"int64_t s[{len(self.sizes) + 1}];", f"void *b[{len(self.buffers) + 1}];"]
        body += [f"TRY({name}_{number}(rt, kept, inputs, s, b));" for number in range(len(parts))]
        text += [f"DRIVER({name}) {{", *indented([*body, "return OMEP_OK;"]), "}"]
        return "\n".join(text)

    def step(self, step: Step) -> None:
        for buffer in step.writes():
            if buffer not in self.buffers:
                self.allocate(buffer, step.overwrites if isinstance(step, InPlaceCall) else None)
        match step:
            case Check():
                status = "OMEP_INVALID_ARGUMENT" if step.invalid_argument else "OMEP_FAIL"
                message = json.dumps(step.message.replace("%", "%%").replace("{}", "%lld"))
                arguments = [self.size(step.condition), status, message]
                self.lines.append(
                    f"CHECK({', '.join([*arguments, *map(self.size, step.values)])});"
                )
            case Read():
                atom = sym.as_atom(step.symbol)
                assert atom is not None
                self.define(atom, f"*({self.pointer(step.element)})")
            case Loop():
                self.loop(step)
            case Call():
                struct = f"({step.arguments_type}){self.field(step)}"
                self.lines.append(f"TRY(omep_{step.kernel}(rt, &{struct}));")
            case _:
                raise AssertionError(f"no pass lowered {type(step).__name__}")

    def allocate(self, buffer: Buffer, over_input: int | None) -> None:
        place = f"kept[{self.kept[buffer]}]" if buffer in self.kept else f"b[{len(self.buffers)}]"
        if buffer in self.outputs:
            shape, position = self.outputs[buffer], list(self.outputs).index(buffer)
            arguments = f"rt, {position}, {self.array(shape)}, {len(shape)}"
            call = f"rt->output({arguments})"
            if over_input is not None:
                call = f"rt->output_in_place({arguments}, {over_input})"
        else:
            function = "omep_kept" if buffer in self.kept else "omep_scratch"
            sizes = f"{len(buffer.sizes)}, {self.array(buffer.sizes)}"
            call = f"{function}(rt, {buffer.dtype.numpy.itemsize}, {sizes})"
        self.buffers[buffer] = place
        self.lines.append(f"ALLOCATE({place}, {call});")

    def loop(self, step: Loop) -> None:
        expr, (*rows, columns) = step.value.expr, step.value.shape
        reductions = [node for node in walk(expr) if isinstance(node, Reduce)]
        along_rows = [node for node in reductions if len(rows) not in node.axes]
        work = 2 + cost(expr) // 2 + len(loads(expr))
        # A reduction along the row is paid for by the row's vectors.
        passes = sum(
            sym.ceildiv(node.extent, sym.maximum(columns, self.lanes))
            if node in along_rows
            else node.extent
            for node in reductions
        )
        arguments = [self.closure(step.value, step.target)]
        arguments += map(self.size, (sym.product(rows), columns, work + passes * 2))
        is_whole = along_rows or takes_whole_rows(step.value, self.lanes)
        arguments.append("false" if is_whole else "true")
        self.lines.append(f"omep_run_loop(rt, {', '.join(arguments)});")

    def closure(self, value: Tensor, target: Tensor | None) -> str:
        function = render_loop(value, target, self.lanes)
        name = self.loop_names.setdefault(function.body, f"loop_{len(self.loop_names)}")
        arguments = ", ".join(
            f"{{{self.address(argument)}}}"
            if isinstance(argument, Address)
            else f"{{.size = {self.size(argument)}}}"
            for argument in function.arguments
        )
        return f"(omep_loop){{{name}, (omep_arg[]){{{arguments or '{0}'}}}}}"

    def field(self, value: Any) -> str:
        match value:
            case Struct():
                pairs = (f".{name} = {self.field(v)}" for name, v in value.members().items())
                return f"{{{', '.join(pairs)}}}"
            case Tensor() | Out():
                # A kernel may take the elements for words of another type.
                return (
                    f"(void *)({self.pointer(value.tensor if isinstance(value, Out) else value)})"
                )
            case Epilogue():
                return self.closure(value.value, value.target)
            case tuple():
                return self.array(value)
            case float():
                return real(value)
        return self.size(value)

    def pointer(self, view: Tensor) -> str:
        return self.address(Address(view.buffer, view.load.at.offset))

    def address(self, address: Address) -> str:
        base = f"({element_type(address.buffer.dtype)} *){self.buffers[address.buffer]}"
        return base if address.offset == 0 else f"{base} + {self.size(address.offset)}"

    def array(self, sizes: Sequence[Size]) -> str:
        return f"(int64_t[]){{{', '.join(map(self.size, sizes)) or '0'}}}"

    def define(self, value: Size | Atom, text: str) -> None:
        self.sizes[value] = f"s[{len(self.sizes)}]"
        self.lines.append(f"{self.sizes[value]} = {text};")

    def size(self, size: Size) -> str:
        if isinstance(size, int):
            return integer(size)
        for atom in innermost_first(size, self.sizes):
            operands, array = [*map(self.size, atom.args)], self.array(atom.args)
            self.define(atom, _ATOMS[atom.op].format(*operands, count=len(operands), array=array))
        value = sym.as_atom(size) or size
        if value not in self.sizes:
            terms = (
                " * ".join(
                    [integer(scale)] * (scale != 1 or not atoms) + [self.sizes[a] for a in atoms]
                )
                for atoms, scale in size.terms
            )
            self.define(size, " + ".join(terms))
        return self.sizes[value]
