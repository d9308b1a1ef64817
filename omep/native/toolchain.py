"""The clang and lld inside the ``ziglang`` package.

They are called directly, not through ``zig cc``, which would first build a libc and keep a cache
of its own.
"""

from __future__ import annotations

import functools
import importlib.util
import tempfile
from collections.abc import Sequence
from pathlib import Path

from omep.errors import CompilerNotFoundError
from omep.native.cpu import named_cpu
from omep.native.platform.linking import freestanding_flags, libc_flags, link_arguments
from omep.native.platform.targets import PROGRAM_SUFFIX, Platform
from omep.native.process import run_tool

_BASE_FLAGS = ("-fPIC", "-fno-stack-protector", "-fno-color-diagnostics", "-ferror-limit=5")
_ZIG = f"zig{PROGRAM_SUFFIX}"


class ToolchainMissingError(CompilerNotFoundError):
    """``ziglang`` is not installed. Code that is in the cache still runs."""


@functools.cache
def _package() -> Path:
    spec = importlib.util.find_spec("ziglang")
    if spec is None or spec.origin is None or not Path(spec.origin).with_name(_ZIG).exists():
        raise ToolchainMissingError("omep's C compiler is missing: run `pip install ziglang`")
    return Path(spec.origin).parent


@functools.cache
def toolchain_identity() -> str:
    # importlib.metadata would add tens of milliseconds to a warm start.
    records = sorted(_package().parent.glob("ziglang-*.dist-info"))
    size = (_package() / _ZIG).stat().st_size
    return f"{records[-1].stem if records else 'ziglang'} ({size} bytes)"


def _header_flags(target: str, libc: bool) -> list[str]:
    library = _package() / "lib"
    platform = Platform.of_triple(target.removeprefix("--target="))
    if libc:
        mode = libc_flags(platform, library / "libc" / "include")
    else:
        # Clang's own stdint.h then stands alone; -fbuiltin keeps memcpy and sqrtf inline.
        mode = ["-ffreestanding", "-fbuiltin", *freestanding_flags(platform)]
    return ["-nostdinc", f"-I{Path(__file__).parent}", f"-isystem{library / 'include'}", *mode]


def compile_object(
    source: Path, output: Path, flags: Sequence[str], timeout: float, *, libc: bool = False
) -> None:
    """Without a ``Cpu``'s flags, the code suits any CPU of the host's architecture."""
    if not any(flag.startswith("--target=") for flag in flags):
        flags = [*named_cpu("portable").flags, *flags]
    target = [flag for flag in flags if flag.startswith("--target=")][-1]
    argv = [str(_package() / _ZIG), "clang", *_BASE_FLAGS, *_header_flags(target, libc), *flags]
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
    """For the host, unless a ``platform`` is given. ``flags`` are its linker's own."""
    paths, output = [str(path.absolute()) for path in objects], output.absolute()
    with tempfile.TemporaryDirectory(dir=output.parent, ignore_cleanup_errors=True) as scratch:
        tool, *arguments = link_arguments(platform or Platform.host(), paths, output, Path(scratch))
        argv = [str(_package() / _ZIG), tool, *flags, *arguments]
        run_tool(argv, timeout, label="lld", has_children=False)
