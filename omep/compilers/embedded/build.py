"""Builds a library from generated source and the tuned kernels that it calls."""

from __future__ import annotations

import contextvars
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from omep.compilers.embedded.kernels.headers import KERNELS
from omep.compilers.embedded.render.library import Source
from omep.compilers.embedded.target import Target
from omep.hashing import digest, source_digest
from omep.native.cache import Cache
from omep.native.cpu import usable_cores
from omep.native.toolchain import compile_object, link_library, toolchain_identity

LIBRARY = "region.so"

# Contraction stays within one statement, and generated code has one operation to a statement:
# it rounds where ORT rounds. Sizes that overflow wrap, and are then caught by checks.
_FLAGS = (
    *("-O2", "-std=gnu11", "-ffp-contract=on", "-fno-math-errno", "-fwrapv", "-fwrapv-pointer"),
    *("-fno-strict-aliasing", "-fvisibility=hidden", "-ffunction-sections", "-fno-vectorize"),
    *("-fno-slp-vectorize", "-Wno-psabi"),
)


def _units_of(files: list[Path]) -> list[Path]:
    """The C files behind these files and all that they include.

    ``x.h`` is implemented by ``x.c`` and by each ``x_*.c`` beside it.
    """
    found = list(dict.fromkeys(files))
    for path in found:
        names = re.findall(r'^#include "(\w+/\w+\.h)"', path.read_text("utf-8"), re.MULTILINE)
        more = [KERNELS / name for name in names]
        if path.suffix == ".h":
            for pattern in (f"{path.stem}.c", f"{path.stem}_*.c"):
                more += sorted(path.parent.glob(pattern))
        found += (other for other in more if other not in found)
    return [path for path in found if path.suffix == ".c"]


def kernel_key(unit: Path, target: Target) -> str:
    """The cache key of a tuned kernel's object file."""
    sources = source_digest("compilers/embedded/kernels", "native")
    return digest(toolchain_identity(), *target.flags, *_FLAGS, sources, unit.name)


def build_library(
    source: Source, target: Target, cache: Cache, folder: Path, timeout: float
) -> None:
    deadline = time.monotonic() + timeout
    flags = (*target.flags, *_FLAGS, f"-I{KERNELS}")
    generated = folder / "region.c"
    generated.write_text(source.text, "utf-8")
    units = _units_of([KERNELS / name for name in source.files])

    def compile_to(unit: Path, output: Path) -> None:
        compile_object(unit, output, flags, max(deadline - time.monotonic(), 0.001))

    def object_of(unit: Path) -> Path:
        output = folder / f"{unit.stem}.o"
        if unit == generated:
            compile_to(unit, output)
            return output
        # Tuned kernels are built once for each CPU.
        key = kernel_key(unit, target)
        with cache.entry("kernel", key, lambda into: compile_to(unit, into / "kernel.o")) as entry:
            shutil.copyfile(entry.folder / "kernel.o", output)
        return output

    with ThreadPoolExecutor(usable_cores()) as pool:
        # The context carries Ctrl-C to the workers.
        jobs = [
            pool.submit(contextvars.copy_context().run, object_of, u) for u in (generated, *units)
        ]
        objects = [job.result() for job in jobs]
    link_library(objects, folder / LIBRARY, max(deadline - time.monotonic(), 0.001))
    for path in objects:
        path.unlink()
