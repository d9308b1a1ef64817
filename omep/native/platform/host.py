"""What the system says of the machine."""

from __future__ import annotations

import functools
import os
import sys

from omep.native.platform.targets import PLATFORMS, Platform

if sys.platform == "win32":
    from omep.native.platform.windows import machine as _system
elif sys.platform == "darwin":
    from omep.native.platform.posix import macos as _system
else:
    from omep.native.platform.posix import linux as _system

_TESTED_SYSTEMS = ("linux", "windows")


def unsupported_platform() -> str | None:
    """Why omep cannot build code here, if it cannot."""
    if Platform.host() in PLATFORMS:
        return None
    supported = ", ".join(known.name for known in PLATFORMS)
    return f"omep runs on {supported}, and this is {Platform.host().name}"


def is_tested() -> bool:
    """Whether omep has ever been run on this operating system."""
    return Platform.host().system in _TESTED_SYSTEMS


def cpuinfo() -> str:
    """The CPU's name and features, as Linux's /proc/cpuinfo gives them; or nothing."""
    try:
        return "" if unsupported_platform() else _system.cpuinfo()
    except OSError:
        return ""


@functools.cache
def physical_cores() -> int:
    """The machine's cores, whatever the process may use. Every warm start asks."""
    try:
        cores = _system.physical_cores()
    except OSError:
        cores = 0
    return cores or os.cpu_count() or 1
