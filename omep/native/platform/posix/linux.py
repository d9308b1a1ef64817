"""The CPU, as Linux describes it."""

from __future__ import annotations

from pathlib import Path


def cpuinfo() -> str:
    return Path("/proc/cpuinfo").read_text("utf-8", errors="replace")


def physical_cores() -> int:
    siblings = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/topology/thread_siblings_list")
    return len({path.read_bytes() for path in siblings})
