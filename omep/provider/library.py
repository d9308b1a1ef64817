"""Builds the libraries that ONNX Runtime loads: the shim, and the one that needs no Python.

The shim is built on first use and cached, so that the wheel is pure Python.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from pathlib import Path

from omep._version import __version__
from omep.hashing import digest, source_digest
from omep.native.cache import open_cache
from omep.native.cpu import named_cpu
from omep.native.loader import load_own_copy
from omep.native.platform.targets import Platform
from omep.native.toolchain import compile_object, link_library

FILE_NAME = f"libomep_shim{Platform.host().library_suffix}"
_SOURCES = Path(__file__).with_name("shim")
_STANDALONE = Path(__file__).with_name("standalone")
# ONNX Runtime's exceptions may unwind through the shim's frames.
_FLAGS = ("-O2", "-std=gnu11", "-fvisibility=hidden", "-funwind-tables")
_TIMEOUT_SECONDS = 120
#: A trusted model's own copy of the shim, if it has the one of this identity.
CarriedShim = Callable[[str], bytes | None]


def shim_identity() -> str:
    """It leaves out the toolchain, so that a compiled model opens where there is none."""
    return digest(Platform.host().name, *_FLAGS, source_digest("provider/shim", "native"))


def build_shim(folder: Path) -> None:
    _build(_SOURCES / "shim.c", folder / FILE_NAME, Platform.host())


def build_standalone(folder: Path, platform: Platform) -> Path:
    output = folder / f"libomep{platform.library_suffix}"
    _build(_STANDALONE / "library.c", output, platform, f'-DOMEP_VERSION="{__version__}"')
    return output


def _build(source: Path, output: Path, platform: Platform, *defines: str) -> None:
    flags, unit = (
        (*named_cpu("portable", platform).flags, *_FLAGS, *defines),
        output.with_suffix(".o"),
    )
    compile_object(source, unit, flags, _TIMEOUT_SECONDS, libc=True)
    link_library([unit], output, _TIMEOUT_SECONDS, platform=platform)
    unit.unlink()


def is_shim_built(cache_dir: Path | None) -> bool:
    return open_cache(cache_dir).has("shim", shim_identity())


def shim_bytes(cache_dir: Path | None) -> bytes:
    with open_cache(cache_dir).entry("shim", shim_identity(), build_shim) as entry:
        return (entry.folder / FILE_NAME).read_bytes()


def load_shim(cache_dir: Path | None, carried: CarriedShim | None = None) -> ctypes.CDLL:
    """Each call loads it anew. A compiled model's own copy spares a new machine the compiler."""
    cache, identity = open_cache(cache_dir), shim_identity()
    copy = carried(identity) if carried and not cache.has("shim", identity) else None

    def unpack(folder: Path) -> None:
        (folder / FILE_NAME).write_bytes(copy or b"")

    # The copy is kept apart, where no session that has not trusted the model finds it.
    source = ("unpacked", digest(copy), unpack) if copy else ("shim", identity, build_shim)
    with cache.entry(*source) as entry:
        return load_own_copy(entry.folder / FILE_NAME, cache.root)
