"""Prints a whole program as the source of one library."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from omep.compilers.embedded.ir.calls import Call
from omep.compilers.embedded.ir.steps import Program
from omep.compilers.embedded.render.driver import Driver
from omep.compilers.embedded.render.loops import PARAMETERS
from omep.graph import symbolic as sym


@dataclass(frozen=True)
class Source:
    text: str
    #: A call of each tuned kernel that it uses, by the kernel's name.
    kernels: Mapping[str, Call]
    #: The region's constants that it is prepared with.
    weights: tuple[int, ...]
    #: As ``Program.padding``.
    padding: str | None


def render_library(program: Program, lanes: int) -> Source:
    early, late = (
        list(dict.fromkeys(buffer for step in steps for buffer in step.reads()))
        for steps in (program.preparation, program.steps)
    )
    prepared = {buffer for step in program.preparation for buffer in step.writes()}
    # Weights that a run reads as they are come first, among the weights and among what is kept.
    held = [buffer for buffer in late if buffer.weight is not None]
    lasting = (*held, *(buffer for buffer in late if buffer in prepared))
    kept = {buffer: slot for slot, buffer in enumerate(lasting)}
    weights = {buffer: buffer.weight for buffer in (*held, *early) if buffer.weight is not None}
    held_bytes = [sym.product(buffer.sizes) * buffer.dtype.numpy.itemsize for buffer in held]
    loop_names: dict[str, str] = {}

    given = {buffer: f"inputs[{position}].data" for position, buffer in enumerate(weights)}
    prepare = Driver(loop_names, lanes, given, kept, {}).function("prepare", program.preparation)
    given = {buffer: f"inputs[{buffer.input}].data" for buffer in late if buffer.input is not None}
    given |= {buffer: f"kept[{slot}]" for buffer, slot in kept.items()}
    run = Driver(loop_names, lanes, given, {}, program.outputs).function("run", program.steps)

    steps = (*program.preparation, *program.steps)
    calls = {step.kernel: step for step in steps if isinstance(step, Call)}
    headers = ["runtime/region.h", *sorted({call.header for call in calls.values()})]
    sections = [
        "\n".join(f'#include "{header}"' for header in headers),
        "\n".join(
            f"int omep_{name}(omep_runtime *, const {call.arguments_type} *);"
            for name, call in calls.items()
        ),
        *(f"LOOP void {name}({PARAMETERS}) {{\n{body}\n}}" for body, name in loop_names.items()),
        prepare,
        run,
        f"EXPORT_REGION({', '.join(map(str, [len(kept), len(held), *held_bytes]))})\n",
    ]
    return Source("\n\n".join(sections), calls, tuple(weights.values()), program.padding)
