"""What the system says of the machine."""

from __future__ import annotations

import functools
import os
import platform
import sys
from pathlib import Path

#: Clang's target for each architecture.
TRIPLES = {
    "x86_64": "x86_64-linux-gnu",
    "aarch64": "aarch64-linux-gnu",
    "s390x": "s390x-linux-gnu",
    "ppc64le": "powerpc64le-linux-gnu",
}


def unsupported_platform() -> str | None:
    """Why omep cannot build code here, if it cannot."""
    machine = platform.machine()
    if sys.platform == "linux" and machine in TRIPLES and sys.maxsize > 2**32:
        return None
    supported = ", ".join(TRIPLES)
    return f"omep needs 64-bit Linux ({supported}), and this is {sys.platform} on {machine}"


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
