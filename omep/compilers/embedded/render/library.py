"""Prints a whole program as the source of one library."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from omep.compilers.embedded.ir.steps import Call, Program
from omep.compilers.embedded.render.driver import Driver
from omep.compilers.embedded.render.loops import PARAMETERS


@dataclass(frozen=True)
class Source:
    text: str
    #: The tuned kernels that it calls.
    kernels: frozenset[str]
    headers: tuple[str, ...]
    #: The region's constants that it is prepared with.
    weights: tuple[int, ...]


def render_library(program: Program, lanes: int) -> Source:
    early, late = (
        list(dict.fromkeys(buffer for step in steps for buffer in step.reads()))
        for steps in (program.preparation, program.steps)
    )
    prepared = {buffer for step in program.preparation for buffer in step.writes()}
    kept = {buffer: slot for slot, buffer in enumerate(b for b in late if b in prepared)}
    weights = {buffer: buffer.weight for buffer in early if buffer.weight is not None}
    loop_names: dict[str, str] = {}

    given = {buffer: f"inputs[{position}].data" for position, buffer in enumerate(weights)}
    prepare = Driver(loop_names, lanes, given, kept, {}).function("prepare", program.preparation)
    given = {buffer: f"inputs[{buffer.input}].data" for buffer in late if buffer.input is not None}
    given |= {buffer: f"kept[{slot}]" for buffer, slot in kept.items()}
    run = Driver(loop_names, lanes, given, {}, program.outputs).function("run", program.steps)

    steps = (*program.preparation, *program.steps)
    kernels = frozenset(step.kernel for step in steps if isinstance(step, Call))
    root = Path(__file__).parents[1] / "kernels"
    found = (next(root.rglob(f"{name}.h")) for name in ("region", *sorted(kernels)))
    headers = tuple(str(path.relative_to(root)) for path in found)
    sections = [
        "\n".join(f'#include "{header}"' for header in headers),
        *(f"LOOP void {name}({PARAMETERS}) {{\n{body}\n}}" for body, name in loop_names.items()),
        prepare,
        run,
        f"EXPORT_REGION({len(kept)})\n",
    ]
    return Source("\n\n".join(sections), kernels, headers, tuple(weights.values()))
