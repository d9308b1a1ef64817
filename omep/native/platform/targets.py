"""The systems and architectures that code can be built for."""

from __future__ import annotations

import platform
import sys
from typing import NamedTuple

from omep.errors import OptionError

#: Clang's target for each system and architecture.
_TRIPLES = {
    ("linux", "x86_64"): "x86_64-linux-gnu",
    ("linux", "aarch64"): "aarch64-linux-gnu",
    ("linux", "s390x"): "s390x-linux-gnu",
    ("linux", "ppc64le"): "powerpc64le-linux-gnu",
    ("windows", "x86_64"): "x86_64-windows-gnu",
    ("macos", "aarch64"): "aarch64-apple-macos13",
}
_LIBRARY_SUFFIXES = {"windows": ".dll", "macos": ".dylib"}
#: As Python, Docker and .NET call them.
_OTHER_NAMES = {
    "win32": "windows",
    "win": "windows",
    "darwin": "macos",
    "osx": "macos",
    "amd64": "x86_64",
    "x64": "x86_64",
    "x86-64": "x86_64",
    "arm64": "aarch64",
}

SYSTEM = _OTHER_NAMES.get(sys.platform, sys.platform)
PROGRAM_SUFFIX = ".exe" if SYSTEM == "windows" else ""


class Platform(NamedTuple):
    system: str
    arch: str

    @staticmethod
    def host() -> Platform:
        """That of this process, which may be emulated. It may be one that is not supported."""
        if sys.platform == "win32":
            arch = "x86_64" if "AMD64" in sys.version else "arm64" if "ARM64" in sys.version else ""
        else:
            arch = platform.machine()
        return Platform(SYSTEM, _OTHER_NAMES.get(arch, arch) if sys.maxsize > 2**32 else "32-bit")

    @staticmethod
    def parse(name: str) -> Platform:
        """From a name such as "windows-x86_64", or "host"."""
        if (plain := name.strip().lower().replace("/", "-")) == "host":
            return Platform.host()
        system, _, arch = plain.partition("-")
        target = Platform(_OTHER_NAMES.get(system, system), _OTHER_NAMES.get(arch, arch))
        if target not in PLATFORMS:
            names = ", ".join(known.name for known in PLATFORMS)
            raise OptionError(f"No target is named {name!r}; the names are {names}.")
        return target

    @staticmethod
    def of_triple(triple: str) -> Platform:
        return next(known for known in PLATFORMS if known.triple == triple)

    @property
    def name(self) -> str:
        return f"{self.system}-{self.arch}"

    @property
    def triple(self) -> str:
        return _TRIPLES[self]

    @property
    def library_suffix(self) -> str:
        return _LIBRARY_SUFFIXES.get(self.system, ".so")


PLATFORMS = tuple(Platform(*pair) for pair in _TRIPLES)
