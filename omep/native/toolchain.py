"""The clang and lld inside the ``ziglang`` package.

They are called directly, not through ``zig cc``, which would first build a libc and keep a cache
of its own. Libraries link nothing: the process has memcpy and libm when it loads them.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Sequence
from pathlib import Path

from omep.errors import CompilerNotFoundError
from omep.native.cpu import named_cpu
from omep.native.platform.targets import Platform
from omep.native.process import run_tool

_BASE_FLAGS = ("-fPIC", "-fno-stack-protector", "-fno-color-diagnostics", "-ferror-limit=5")
_HEADER_FAMILIES = {"x86_64": "x86", "powerpc64le": "powerpc"}


class ToolchainMissingError(CompilerNotFoundError):
    """``ziglang`` is not installed. Code that is in the cache still runs."""


@functools.cache
def _package() -> Path:
    spec = importlib.util.find_spec("ziglang")
    if spec is None or spec.origin is None or not Path(spec.origin).with_name("zig").exists():
        raise ToolchainMissingError("omep's C compiler is missing: run `pip install ziglang`")
    return Path(spec.origin).parent


@functools.cache
def toolchain_identity() -> str:
    # importlib.metadata would add tens of milliseconds to a warm start.
    records = sorted(_package().parent.glob("ziglang-*.dist-info"))
    size = (_package() / "zig").stat().st_size
    return f"{records[-1].stem if records else 'ziglang'} ({size} bytes)"


def _header_flags(target: str, libc: bool) -> list[str]:
    library = _package() / "lib"
    folders = [library / "include"]
    if libc:
        arch = target.removeprefix("--target=").partition("-")[0]
        family = _HEADER_FAMILIES.get(arch, arch)
        names = (f"{family}-linux-gnu", "generic-glibc", f"{family}-linux-any", "any-linux-any")
        folders += [library / "libc" / "include" / name for name in names]
    # Freestanding, clang's own stdint.h stands alone; -fbuiltin keeps memcpy and sqrtf inline.
    mode = ["-D__GLIBC_MINOR__=28"] if libc else ["-ffreestanding", "-fbuiltin"]
    return ["-nostdinc", *mode, f"-I{Path(__file__).parent}", *(f"-isystem{f}" for f in folders)]


def compile_object(
    source: Path, output: Path, flags: Sequence[str], timeout: float, *, libc: bool = False
) -> None:
    """Without a ``Cpu``'s flags, the code suits any CPU of the host's architecture."""
    if not any(flag.startswith("--target=") for flag in flags):
        flags = [*named_cpu("portable").flags, *flags]
    target = [flag for flag in flags if flag.startswith("--target=")][-1]
    argv = [str(_package() / "zig"), "clang", *_BASE_FLAGS, *_header_flags(target, libc), *flags]
    argv += ["-c", str(source.absolute()), "-o", str(output.absolute())]
    run_tool(argv, timeout, label="clang", has_children=False)


def link_library(
    objects: Sequence[Path],
    output: Path,
    timeout: float,
    *,
    flags: Sequence[str] = (),
    platform: Platform | None = None,
) -> None:
    """``flags`` are lld's own. -Bsymbolic keeps each library's calls to its own functions."""
    argv = [str(_package() / "zig"), "ld.lld", "-shared", "-Bsymbolic", "--gc-sections"]
    # Mapping the output would turn a full disk into a crash that names no cause.
    argv += ["--eh-frame-hdr", "--no-mmap-output-file", "--threads=1", *flags]
    argv += [*(str(path.absolute()) for path in objects), "-o", str(output.absolute())]
    run_tool(argv, timeout, label="lld", has_children=False)
