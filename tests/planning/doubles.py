"""A test double of a compiler, which hands each region back to ONNX Runtime as a host call.

It fails, hangs or errs on the op types that a test names. It exercises planning and the commands,
and proves nothing about a real compiler.
"""

import functools
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from omep.analysis import tournament
from omep.compilers.interface import Compiler, Survey
from omep.compilers.manifest import Manifest
from omep.errors import CompileError, CompilerNotFoundError
from omep.graph.onnx_io import to_model
from omep.native.process import run_tool
from omep.native.toolchain import compile_object, link_library
from omep.planning import planner, tuning
from tests.support import ort_session


@functools.cache
def small_library(answer=1):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "a.c").write_text(
            '#include "platform/freestanding.h"\n'
            f"EXPORT int omep_region_abi(void) {{ return {answer}; }}"
            "EXPORT int omep_region_prepare(void) { return 0; }"
            "EXPORT int omep_region_run(void) { return 2; }"
        )
        compile_object(folder / "a.c", folder / "a.o", [], 600)
        link_library([folder / "a.o"], folder / "a.so", 600)
        return (folder / "a.so").read_bytes()


@dataclass
class CompilerDouble(Compiler):
    refuses: tuple = ()
    fails_on: tuple = ()
    hangs_on: tuple = ()
    #: Op types that it runs as others.
    mistakes: dict = field(default_factory=dict)
    largest_region: int = 10**6
    gain: float | None = None
    version: str = "1"
    #: Seconds that each call takes, by the value of the kernel choice "pace"; the first is default.
    paces: dict = field(default_factory=lambda: {"usual": 0})
    pace: str = ""
    surveys: list = field(default_factory=list)
    compiled: list = field(default_factory=list)

    name = "double"
    embeds_weights = True

    def identity(self):
        return repr(replace(self, surveys=[], compiled=[]))

    def choices(self):
        return {"pace": tuple(self.paces)}

    def survey(self, graph):
        self.surveys.append(len(graph.nodes))
        refusals = {i: "refused" for i, n in enumerate(graph.nodes) if n.op_type in self.refuses}
        gains = None if self.gain is None else dict.fromkeys(range(len(graph.nodes)), self.gain)
        return Survey(refusals, gains=gains)

    def compile(self, region, folder, timeout):
        op_types = [node.op_type for node in region.nodes]
        self.compiled.append(op_types)
        (folder / "source.txt").write_text(" ".join(op_types))
        if set(op_types) & set(self.hangs_on):
            run_tool([sys.executable, "-Sc", "import time; time.sleep(600)"], timeout)
        if set(op_types) & set(self.fails_on) or len(op_types) > self.largest_region:
            raise CompileError("the double's own words")
        nodes = [replace(n, op_type=self.mistakes.get(n.op_type, n.op_type)) for n in region.nodes]
        model = to_model(replace(region, nodes=tuple(nodes)))
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        (folder / "region.so").write_bytes(small_library())
        return Manifest(self.name, "region.so", companions=("model.onnx",))

    def host_call(self, manifest, folder):
        session = ort_session(folder / "model.onnx", optimize=False)
        names = [one.name for one in session.get_inputs()]
        delay = self.paces[self.pace or next(iter(self.paces))]

        def call(run):
            time.sleep(delay)
            return session.run(None, dict(zip(names, run.inputs, strict=True)))

        return call


def use_double(monkeypatch, **behaviour):
    """Stand in for the embedded compiler, on a machine that has no onnx-mlir."""
    double = CompilerDouble(**behaviour)

    def select(options):
        if options.compiler == "onnx-mlir":
            raise CompilerNotFoundError("the double has no onnx-mlir")
        return replace(double, pace=dict(options.kernel_choices).get("pace", ""))

    for module in (planner, tuning, tournament):
        monkeypatch.setattr(module, "select_compiler", select)
    return double
