"""Builds a library from generated source and the tuned kernels that it calls."""

from __future__ import annotations

import contextvars
import functools
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from omep.compilers.embedded.render.library import Source
from omep.compilers.embedded.target import Target
from omep.hashing import digest
from omep.native.cache import Cache
from omep.native.cpu import usable_cores
from omep.native.toolchain import compile_object, link_library, toolchain_identity

KERNELS = Path(__file__).with_name("kernels")
LIBRARY = "region.so"

# Contraction stays within one statement, and generated code has one operation to a statement:
# it rounds where ORT rounds. Sizes that overflow wrap, and are then caught by checks.
_FLAGS = (
    *("-O2", "-std=gnu11", "-ffp-contract=on", "-fno-math-errno", "-fwrapv", "-fwrapv-pointer"),
    *("-fno-strict-aliasing", "-fvisibility=hidden", "-ffunction-sections", "-fno-vectorize"),
    *("-fno-slp-vectorize", "-Wno-psabi", f"-I{KERNELS}"),
)


def _included(path: Path) -> list[Path]:
    names = re.findall(r'^#include "(\w+\.h)"', path.read_text(), re.MULTILINE)
    return [KERNELS / name for name in names if (KERNELS / name).exists()]


def _closure(first: list[Path], *, with_sources: bool) -> list[Path]:
    """With all that they include. ``x.h`` is implemented by ``x.c`` and by each ``x_*.c``."""
    found = list(first)
    for path in found:
        more = _included(path)
        if with_sources and path.suffix == ".h":
            more += [*KERNELS.glob(f"{path.stem}.c"), *sorted(KERNELS.glob(f"{path.stem}_*.c"))]
        found += (other for other in more if other not in found)
    return found


@functools.cache
def _text_of_unit(unit: Path) -> str:
    return "".join(path.read_text() for path in _closure([unit], with_sources=False))


def build_library(
    source: Source, target: Target, cache: Cache, folder: Path, timeout: float
) -> None:
    deadline = time.monotonic() + timeout
    flags = (*target.flags, *_FLAGS)
    generated = folder / "region.c"
    generated.write_text(source.text)
    headers = [KERNELS / f"{name}.h" for name in ("common", *sorted(source.kernels))]
    units = [path for path in _closure(headers, with_sources=True) if path.suffix == ".c"]

    def compile_to(unit: Path, output: Path) -> None:
        compile_object(unit, output, flags, max(deadline - time.monotonic(), 0.001))

    def object_of(unit: Path) -> Path:
        output = folder / f"{unit.stem}.o"
        if unit == generated:
            compile_to(unit, output)
            return output
        # Tuned kernels are built once for each CPU.
        key = digest(toolchain_identity(), *flags[:-1], _text_of_unit(unit))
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
