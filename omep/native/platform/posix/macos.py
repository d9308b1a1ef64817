"""The CPU, as macOS describes it."""

from __future__ import annotations

import ctypes

#: By Linux's names.
_FEATURES = {"asimddp": "FEAT_DotProd", "i8mm": "FEAT_I8MM", "bf16": "FEAT_BF16"}


def _sysctl(name: str) -> bytes:
    """Empty for a name that this release of the system does not know."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    read = ctypes.CDLL(None).sysctlbyname
    failed = read(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def cpuinfo() -> str:
    model = _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode(errors="replace")
    found = (name for name, key in _FEATURES.items() if any(_sysctl(f"hw.optional.arm.{key}")))
    return f"model name: {model}\nFeatures: {' '.join(found)}"


def physical_cores() -> int:
    return int.from_bytes(_sysctl("hw.physicalcpu"), "little")
