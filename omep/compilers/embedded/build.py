"""Builds a library from generated source and the tuned kernels that it calls."""

from __future__ import annotations

import contextvars
import re
import shutil
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from omep.compilers.embedded.ir.calls import Call
from omep.compilers.embedded.kernels.headers import KERNELS
from omep.compilers.embedded.render.library import Source
from omep.compilers.embedded.target import Target
from omep.hashing import digest, source_digest
from omep.native.cache import Cache
from omep.native.cpu import usable_cores
from omep.native.toolchain import compile_object, link_library, toolchain_identity

#: How the exports of region_abi.h begin.
_EXPORT = "omep_region"

# Contraction stays within one statement, and generated code has one operation to a statement:
# it rounds where ORT rounds. Sizes that overflow wrap, and are then caught by checks.
_FLAGS = (
    *("-O2", "-std=gnu11", "-ffp-contract=on", "-fno-math-errno", "-fwrapv", "-fwrapv-pointer"),
    *("-fno-strict-aliasing", "-fvisibility=hidden", "-ffunction-sections", "-fno-vectorize"),
    *("-fno-slp-vectorize", "-Wno-psabi"),
)


@dataclass(frozen=True)
class Unit:
    """A C file of ``kernels/``, and the flags that fill it in if it is a template."""

    name: str
    path: Path
    defines: tuple[str, ...] = ()

    def key(self, target: Target) -> str:
        """Of its object file in the cache."""
        sources = source_digest("compilers/embedded/kernels", "native")
        flags = (*target.flags, *_FLAGS, *self.defines)
        return digest(toolchain_identity(), *flags, sources, self.path.name)


def _units_of(calls: Mapping[str, Call]) -> list[Unit]:
    """The C files of the calls, and those behind all that they include.

    ``x.h`` is implemented by ``x.c`` and by each ``x_*.c`` beside it.
    """
    templates = [
        Unit(name, KERNELS / call.source, (f"-DFUNCTION=omep_{name}", *defines))
        for name, call in calls.items()
        if (defines := [f"-D{macro}={value}" for macro, value in call.macros])
    ]
    names = ["runtime/region.h", *(call.source for call in calls.values())]
    found = [KERNELS / name for name in dict.fromkeys(names)]
    for path in found:
        names = re.findall(r'^#include "(\w+/\w+\.h)"', path.read_text("utf-8"), re.MULTILINE)
        more = [KERNELS / name for name in names if not name.startswith("platform/")]
        if path.suffix == ".h":
            for pattern in (f"{path.stem}.c", f"{path.stem}_*.c"):
                more += sorted(path.parent.glob(pattern))
        found += (other for other in more if other not in found)
    plain = [path for path in found if path not in {unit.path for unit in templates}]
    return templates + [Unit(path.stem, path) for path in plain if path.suffix == ".c"]


def library_name(target: Target) -> str:
    return f"region{target.cpu.platform.library_suffix}"


def build_objects(
    sources: Mapping[str, Source], target: Target, cache: Cache, folder: Path, timeout: float
) -> list[Path]:
    """Object files of the sources and their kernels. A source's exports begin with its name."""
    deadline = time.monotonic() + timeout
    flags = (*target.flags, *_FLAGS, f"-I{KERNELS}")
    generated = []
    for name, source in sources.items():
        exports = tuple(f"-D{_EXPORT}_{part}={name}_{part}" for part in ("abi", "prepare", "run"))
        generated.append(Unit(name, folder / f"{name.removeprefix('omep_')}.c", exports))
        generated[-1].path.write_text(source.text, "utf-8")
    units = _units_of({k: call for one in sources.values() for k, call in one.kernels.items()})

    def compile_to(unit: Unit, output: Path) -> None:
        left = max(deadline - time.monotonic(), 0.001)
        compile_object(unit.path, output, (*flags, *unit.defines), left)

    def object_of(unit: Unit) -> Path:
        output = folder / f"{unit.name}.o"
        if unit in generated:
            compile_to(unit, output)
            return output
        # Tuned kernels are built once for each CPU.
        key = unit.key(target)
        with cache.entry("kernel", key, lambda into: compile_to(unit, into / "kernel.o")) as entry:
            shutil.copyfile(entry.folder / "kernel.o", output)
        return output

    with ThreadPoolExecutor(usable_cores()) as pool:
        # The context carries Ctrl-C to the workers.
        jobs = [
            pool.submit(contextvars.copy_context().run, object_of, u) for u in (*generated, *units)
        ]
        return [job.result() for job in jobs]


def build_library(
    source: Source, target: Target, cache: Cache, folder: Path, timeout: float
) -> None:
    deadline = time.monotonic() + timeout
    objects = build_objects({_EXPORT: source}, target, cache, folder, timeout)
    left = max(deadline - time.monotonic(), 0.001)
    link_library(objects, folder / library_name(target), left, platform=target.cpu.platform)
    for path in objects:
        path.unlink()
