"""The compiler's flags and the linker's command for each system that code is built for.

A library needs only what its system always has, so any host can link for any other.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from omep.native.platform.targets import Platform

_HEADER_FAMILIES = {"x86_64": "x86", "ppc64le": "powerpc"}


def libc_flags(platform: Platform, headers: Path) -> list[str]:
    """``headers`` is zig's folder of all systems' headers."""
    if platform.system == "windows":
        return [f"-isystem{headers / 'any-windows-any'}", "-D__USE_MINGW_ANSI_STDIO=0"]
    if platform.system == "macos":
        return [f"-isystem{headers / 'any-darwin-any'}"]
    family = _HEADER_FAMILIES.get(platform.arch, platform.arch)
    names = (f"{family}-linux-gnu", "generic-glibc", f"{family}-linux-any", "any-linux-any")
    return [*(f"-isystem{headers / name}" for name in names), "-D__GLIBC_MINOR__=28"]


def freestanding_flags(platform: Platform) -> list[str]:
    """For code with no C library."""
    if platform.system == "windows":
        # Without these tables nothing can walk the stack: no exception, debugger or profiler.
        return ["-fasynchronous-unwind-tables"]
    if platform.system == "macos":
        # Comparing vectors of doubles gives longs, which int64_t must be, as on Linux.
        types = {"__INT64_TYPE__": "long", "__UINT64_TYPE__": "unsigned long"}
        return [flag for name, to in types.items() for flag in (f"-U{name}", f"-D{name}={to}")]
    return []


def link_arguments(
    platform: Platform, objects: Sequence[str], output: Path, scratch: Path
) -> list[str]:
    """Those of zig. What else the linker needs is put in the empty folder ``scratch``."""
    if platform.system == "windows":
        return _link_dll(objects, output, scratch)
    if platform.system == "macos":
        return _link_dylib(objects, output, scratch)
    # -Bsymbolic keeps each library's calls to its own functions. It links nothing: the process has
    # memcpy and libm. Mapping the output would turn a full disk into a crash that names no cause.
    options = ["-Bsymbolic", "--gc-sections", "--eh-frame-hdr", "--no-mmap-output-file"]
    return ["ld.lld", "-shared", *options, "--threads=1", *objects, "-o", str(output)]


def _link_dll(objects: Sequence[str], output: Path, scratch: Path) -> list[str]:
    from omep.native.platform.windows.import_library import import_library

    imports = scratch / "imports.lib"
    imports.write_bytes(import_library())
    # -lldmingw keeps each function's unwind table with it, as exceptions need.
    options = ["-lldmingw", "-dll", "-noentry", "-nodefaultlib", "-noimplib", "-auto-import:no"]
    options += ["-exclude-all-symbols", "-opt:ref", "-Brepro", "-threads:1"]
    # The system's names for the stack probe, and for rounding in the default mode.
    aliases = ("___chkstk_ms=__chkstk", "roundeven=nearbyint", "roundevenf=nearbyintf")
    options += [f"-alternatename:{alias}" for alias in aliases]
    return ["lld-link", *options, *objects, str(imports), f"-out:{output}"]


def _link_dylib(objects: Sequence[str], output: Path, scratch: Path) -> list[str]:
    """Zig has no lld for Mach-O. Its own linker also signs the library, as the system demands."""
    options = ["-dynamic", "-target", "aarch64-macos.13.0", "-lc", "-OReleaseFast", "-dead_strip"]
    options += ["-fno-compiler-rt", "-fno-ubsan-rt", "-install_name", f"@rpath/{output.name}"]
    options += ["--cache-dir", str(scratch), "--global-cache-dir", str(scratch)]
    return ["build-lib", *options, *objects, f"-femit-bin={output}"]
