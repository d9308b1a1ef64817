"""A test double of a compiler, whose regions are C that the test writes. It exercises the shim's
services in ways that no real region would, and proves nothing about a real compiler."""

import numpy as np

from omep.compilers.interface import Compiler, Survey
from omep.compilers.manifest import Manifest
from omep.native.toolchain import compile_object, link_library
from omep.planning import planner
from tests import support

_SOURCE = """
#include "platform/freestanding.h"
#include "region_abi.h"
%(helpers)s
EXPORT int omep_region_abi(void) { return OMEP_ABI_VERSION; }
EXPORT int omep_region_prepare(omep_runtime *rt, const omep_tensor *weights, void **state) {
  float *kept = *state = rt->keep(rt, sizeof(float));
  if (!kept) return OMEP_NO_MEMORY;
  *kept = *(const float *)weights[0].data;
  %(prepare)s
  return OMEP_OK;
}
EXPORT int omep_region_run(omep_runtime *rt, const void *state, const omep_tensor *inputs) {
  const float *x = inputs[0].data;
  int64_t n = inputs[0].shape[0];
  float *y = %(output)s;
  if (!y) return OMEP_NO_MEMORY;
  for (int64_t i = 0; i < n; i++) y[i] = x[i] + *(const float *)state;
  %(run)s
  return OMEP_OK;
}
"""

#: y = x + 1.5: the one model that the double compiles.
MODEL = support.model(
    [support.node("Add", "x w", "y")], {"x": ["n"]}, {"y": ["n"]}, {"w": np.float32(1.5)}
)


class ScriptedCompilerDouble(Compiler):
    name = "double"
    embeds_weights = False

    def __init__(self, run="", prepare="", helpers="", host_call=None, in_place=False):
        output = "rt->output_in_place(rt, 0, &n, 1, 0)" if in_place else "rt->output(rt, 0, &n, 1)"
        parts = {"run": run, "prepare": prepare, "helpers": helpers, "output": output}
        self._source = _SOURCE % parts
        self._host_call = host_call

    def identity(self):
        return self._source

    def survey(self, graph):
        return Survey({i: "not Add" for i, n in enumerate(graph.nodes) if n.op_type != "Add"})

    def compile(self, region, folder, timeout):
        (folder / "region.c").write_text(self._source)
        compile_object(folder / "region.c", folder / "region.o", ["-O1"], timeout)
        link_library([folder / "region.o"], folder / "region.so", timeout)
        return Manifest(self.name, "region.so", (0,))

    def host_call(self, manifest, folder):
        function = self._host_call
        return function and (lambda run: function(run.inputs))


def use_double(monkeypatch, **script):
    monkeypatch.setattr(planner, "select_compiler", lambda _: ScriptedCompilerDouble(**script))


def scripted_session(monkeypatch, *, run="", prepare="", helpers="", host_call=None, **options):
    """``run`` follows the addition, and sees ``rt``, ``x``, ``y`` and their length ``n``."""
    use_double(monkeypatch, run=run, prepare=prepare, helpers=helpers, host_call=host_call)
    return support.compiled_session(MODEL, **options)


def run(session, *values, run_options=None):
    return session.run(None, {"x": np.array(values, np.float32)}, run_options)[0].tolist()
