"""Child processes on Linux and macOS, where a watchdog ends them if this process dies."""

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
                # macOS refuses to signal a group that has only ended processes.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(target, signal.SIGKILL)
            process.kill()
            process.wait()  # After Ctrl-C, leaving Popen's block would not.


def how_it_ended(status: int, output: str) -> tuple[str, str]:
    """Whether it "failed", "crashed", or was "interrupted", "killed" or "out of space"; and why."""
    if status > 0:
        return "failed", ""
    killers = dict.fromkeys((signal.SIGKILL, signal.SIGTERM, signal.SIGHUP), "killed")
    kinds: dict[int, str] = {signal.SIGINT: "interrupted", signal.SIGXFSZ: "out of space"}
    return (kinds | killers).get(-status, "crashed"), str(signal.strsignal(-status))


def pass_on_signal(program: subprocess.Popen[bytes], number: int) -> None:
    """To a program that shares this process's terminal."""
    if number != signal.SIGINT or not _in_the_foreground():
        program.send_signal(number)


def _in_the_foreground() -> bool:
    """There the terminal has sent Ctrl-C to the program already."""
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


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
