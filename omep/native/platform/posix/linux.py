"""The CPU, as Linux describes it."""

from __future__ import annotations

import ctypes
import platform
from pathlib import Path

#: The entry of the auxiliary vector, AT_HWCAP or AT_HWCAP2, and the bit in it.
_ARM_FEATURES = {"asimddp": (16, 20), "i8mm": (26, 13), "bf16": (26, 14)}


def _arm_features() -> str:
    """An emulator passes the host's /proc/cpuinfo on, but gives the process its own vector."""
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    return " ".join(name for name, (at, bit) in _ARM_FEATURES.items() if getauxval(at) >> bit & 1)


def cpuinfo() -> str:
    if platform.machine() == "aarch64":
        return f"Features: {_arm_features()}"
    return Path("/proc/cpuinfo").read_text("utf-8", errors="replace")


def physical_cores() -> int:
    siblings = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/topology/thread_siblings_list")
    return len({path.read_bytes() for path in siblings})
