"""Child processes that never outlive the block that started them, nor this process."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

#: Reads a process's id. When the pipe closes, as it does however this process ends, it kills that
#: one, and then runs its own arguments as a command.
_WATCHDOG = 'read -r target && { read -r _; kill -s KILL -- "$target"; "$@"; }'


@contextlib.contextmanager
def child(
    argv: Sequence[str | Path],
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    *,
    has_children: bool,
    if_orphaned: Sequence[str] = (),
) -> Iterator[subprocess.Popen[bytes]]:
    """A process whose output and errors come through one pipe.

    The command ``if_orphaned`` runs if this process dies within the block.
    """
    with (
        _watchdog(if_orphaned) as watchdog,
        subprocess.Popen(
            argv,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0 if has_children else None,
        ) as process,
    ):
        owner = os.getpid()
        target = -process.pid if has_children else process.pid
        try:
            if watchdog and watchdog.stdin:
                watchdog.stdin.write(b"%d\n" % target)
            yield process
        finally:
            if has_children and os.getpid() == owner:  # A fork may inherit this block.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(target, signal.SIGKILL)
            process.kill()
            process.wait()  # After Ctrl-C, leaving Popen's block would not.


def lower_priority() -> None:
    """Of this process and those that it starts. They still progress on a busy machine."""
    os.nice(10)


@contextlib.contextmanager
def _watchdog(command: Sequence[str]) -> Iterator[subprocess.Popen[bytes] | None]:
    """SIGTERM and SIGKILL run no clean-up in Python, so another process must do it."""
    argv, quiet = ["/bin/sh", "-c", _WATCHDOG, "omep-watchdog", *command], subprocess.DEVNULL
    try:
        watchdog = subprocess.Popen(
            argv, bufsize=0, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0
        )
    except FileNotFoundError:  # A minimal container has no shell, and ends its processes itself.
        watchdog = None
    with watchdog or contextlib.nullcontext():
        try:
            yield watchdog
        finally:
            if watchdog:
                watchdog.kill()
                watchdog.wait()
