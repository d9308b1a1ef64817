"""Child processes on Windows, where a job ends them when its last handle closes."""

from __future__ import annotations

import contextlib
import struct
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from omep.native.platform.windows import api

_EXTENDED_LIMITS = 9
#: The limits of a job: end its processes with it, and show no dialog if one crashes.
_LIMITS = struct.pack("<16xI124x", 0x2000 | 0x400)
_SET_QUOTA_AND_TERMINATE = 0x100 | 0x1
#: Or each compiler would flash a console over a desktop program.
_NO_WINDOW = 0x08000000
_BELOW_NORMAL = 0x4000
_THIS_PROCESS = -1
_LEAST_EXCEPTION, _CTRL_C = 0xC0000000, 0xC000013A


@contextlib.contextmanager
def child(
    argv: Sequence[str | Path],
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    *,
    has_children: bool,
    if_orphaned: Sequence[str] = (),
) -> Iterator[subprocess.Popen[bytes]]:
    """A process whose output and errors come through one pipe. ``if_orphaned`` never runs."""
    with contextlib.ExitStack() as stack:
        job = api.checked("kernel32", "CreateJobObjectW", "p:pp", None, None)
        stack.callback(api.close, job)
        limits = job, _EXTENDED_LIMITS, _LIMITS, len(_LIMITS)
        api.checked("kernel32", "SetInformationJobObject", "i:pipu", *limits)
        quiet, pipe, joined = subprocess.DEVNULL, subprocess.PIPE, subprocess.STDOUT
        process = subprocess.Popen(
            argv,
            cwd=cwd,
            env=env,
            stdin=quiet,
            stdout=pipe,
            stderr=joined,
            creationflags=_NO_WINDOW,
        )
        stack.enter_context(process)
        try:
            _assign(job, process.pid)
            yield process
        finally:
            api.function("kernel32", "TerminateJobObject", "i:pu")(job, 1)
            process.kill()
            process.wait()


def _assign(job: int, pid: int) -> None:
    """It fails for a process that has already ended."""
    open_process = api.function("kernel32", "OpenProcess", "p:uiu")
    if process := open_process(_SET_QUOTA_AND_TERMINATE, False, pid):
        api.function("kernel32", "AssignProcessToJobObject", "i:pp")(job, process)
        api.close(process)


def how_it_ended(status: int, output: str) -> tuple[str, str]:
    if status == _CTRL_C:
        return "interrupted", ""
    if status in (1, 0xFFFFFFFF) and not output:  # As taskkill and Stop-Process leave it.
        return "killed", f"status {status:#x}"
    return "crashed" if status >= _LEAST_EXCEPTION else "failed", f"exception {status:#x}"


def lower_priority() -> None:
    api.function("kernel32", "SetPriorityClass", "i:pu")(_THIS_PROCESS, _BELOW_NORMAL)


def pass_on_signal(program: subprocess.Popen[bytes], number: int) -> None:
    """Nothing to do: the only signals are the console's, which reach all of its programs."""
