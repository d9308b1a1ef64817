"""Compiles a model for Arm's NEON, and runs the library under qemu-user."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import ziglang

from omep.compilers.embedded.compiler import EmbeddedCompiler
from omep.graph.onnx_io import from_model
from omep.native.cpu import named_cpu
from omep.native.toolchain import compile_object
from omep.options import parse_options

_ROOT = Path("/usr/aarch64-linux-gnu")
#: For each named CPU, a core that has its instructions. The first two lack those of the next.
CORES = {
    "neon": "cortex-a72",
    "neon-dotprod": "neoverse-n1",
    "neon-i8mm": "max",
    "neon-bf16": "max",
}
MISSING = (
    None
    if shutil.which("qemu-aarch64") and (_ROOT / "lib" / "crt1.o").exists()
    else "needs Debian's qemu-user and libc6-dev-arm64-cross"
)


def build_runner(folder):
    code, runner = folder / "runner.o", folder / "runner"
    flags = [*named_cpu("neon").flags, "-O1", "-D_GNU_SOURCE"]
    compile_object(Path(__file__).with_name("runner.c"), code, flags, 120, libc=True)
    system = (_ROOT / "lib" / n for n in ("crt1.o", "crti.o", "libc.so.6", "libm.so.6", "crtn.o"))
    linker = [Path(ziglang.__file__).with_name("zig"), "ld.lld", "--allow-shlib-undefined"]
    loader = "--dynamic-linker=/lib/ld-linux-aarch64.so.1"
    subprocess.run([*linker, loader, code, *system, "-o", runner], check=True)
    return runner


def compile_for(cpu, proto, folder, **options):
    """The whole model as one region: its graph, its types and its manifest."""
    graph, compiler = from_model(proto), EmbeddedCompiler(parse_options(options), named_cpu(cpu))
    survey = compiler.survey(graph)
    assert not survey.refusals
    return graph, survey.types, compiler.compile(graph, folder, 600)


class NeonSession:
    """As much of a session as the tests use."""

    def __init__(self, runner, proto, cpu="neon", **options):
        folder = Path(tempfile.mkdtemp(dir=runner.parent))
        self._graph, types, manifest = compile_for(cpu, proto, folder, **options)
        self.kernels = manifest.details["kernels"]
        self._dtypes = [types[name].dtype.numpy for name in self._graph.outputs]
        command = ["qemu-aarch64", "-cpu", CORES[cpu], "-L", _ROOT, runner]
        self._process = subprocess.Popen(
            [*command, folder / manifest.library], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._send_numbers(len(self._dtypes), *(dtype.itemsize for dtype in self._dtypes))
        constants = list(self._graph.constants.values())
        self._send([constants[position] for position in manifest.weights])

    def close(self):
        self._process.communicate()

    def _send_numbers(self, *numbers):
        self._process.stdin.write(np.array(numbers, np.int64).tobytes())

    def _send(self, arrays):
        self._send_numbers(len(arrays))
        for array in arrays:
            self._send_numbers(array.ndim, *array.shape, array.nbytes)
            self._process.stdin.write(array.tobytes())
        self._process.stdin.flush()

    def _receive(self, dtype, count):
        data = self._process.stdout.read(count * np.dtype(dtype).itemsize)
        assert data or not count, f"the region ended with status {self._process.wait()}"
        return np.frombuffer(data, dtype)

    def run(self, _, feed):
        self._send([feed[name] for name in self._graph.inputs])
        results = []
        for dtype in self._dtypes:
            shape = self._receive(np.int64, self._receive(np.int64, 1)[0])
            results.append(self._receive(dtype, shape.prod()).reshape(shape))
        return results
