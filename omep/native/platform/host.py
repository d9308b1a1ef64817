"""What the system says of the machine."""

from __future__ import annotations

import functools
import os
from pathlib import Path

from omep.native.platform.targets import PLATFORMS, Platform


def unsupported_platform() -> str | None:
    """Why omep cannot build code here, if it cannot."""
    if Platform.host() in PLATFORMS:
        return None
    supported = ", ".join(known.name for known in PLATFORMS)
    return f"omep runs on {supported}, and this is {Platform.host().name}"


def cpuinfo() -> str:
    """The kernel's description of the CPU, or nothing."""
    try:
        return Path("/proc/cpuinfo").read_text("utf-8", errors="replace")
    except OSError:
        return ""


@functools.cache
def physical_cores() -> int:
    """The machine's cores, whatever the process may use. Every warm start asks."""
    siblings = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/topology/thread_siblings_list")
    try:
        cores = len({path.read_bytes() for path in siblings})
    except OSError:
        cores = 0
    return cores or os.cpu_count() or 1
