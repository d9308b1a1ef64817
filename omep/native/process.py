"""Running a compiler so that a time limit, Ctrl-C or the end of this process really stops it."""

from __future__ import annotations

import contextlib
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path

from omep.errors import (
    CacheError,
    CompileError,
    CompilerKilledError,
    CompilerNotFoundError,
    CompileTimeoutError,
)
from omep.native.interrupts import ctrl_c_deferred
from omep.native.platform.children import child, how_it_ended

#: Only the main thread sees Ctrl-C. It sets this event to stop the tools of its workers.
cancellation: ContextVar[threading.Event | None] = ContextVar("cancellation", default=None)

POLL_SECONDS = 0.05
_WORDS_KEPT = 3000
_DISK_FULL = (
    "No space left on device",
    "Disk quota exceeded",
    "File too large",
    "no space on device",
    "not enough space on the disk",
)


def raise_if_cancelled() -> None:
    event = cancellation.get()
    if event is not None and event.is_set():
        raise KeyboardInterrupt


def run_tool(
    argv: Sequence[str | Path],
    timeout: float,
    cwd: Path | None = None,
    *,
    label: str | None = None,
    env: Mapping[str, str] | None = None,
    has_children: bool = True,
    if_orphaned: Sequence[str] = (),
) -> str:
    """Return what the tool printed. A failure raises, with the tool's own words."""
    label = label or Path(argv[0]).name
    deadline = time.monotonic() + timeout
    raise_if_cancelled()
    with contextlib.ExitStack() as running:
        # Raised while the tool starts, it would lose the only handle that can stop the tool.
        with ctrl_c_deferred():
            try:
                tool = child(argv, cwd, env, has_children=has_children, if_orphaned=if_orphaned)
                process = running.enter_context(tool)
            except OSError as error:
                raise CompilerNotFoundError(f"cannot start {label}: {error}") from error
        output = _output(process, deadline)
    if output is None:
        raise CompileTimeoutError(f"{label} did not finish in {max(timeout, 0):.3g} s")
    if process.returncode != 0:
        raise _failure(label, process.returncode, output.strip())
    return output


def _output(process: subprocess.Popen[bytes], deadline: float) -> str | None:
    while (left := deadline - time.monotonic()) > 0:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=min(left, POLL_SECONDS))[0].decode(errors="replace")
        raise_if_cancelled()
    return None


def _failure(label: str, status: int, output: str) -> BaseException:
    ending, cause = how_it_ended(status, output)
    if ending == "interrupted":
        return KeyboardInterrupt()
    if ending == "out of space" or any(words in output for words in _DISK_FULL):
        return CacheError(f"{label} ran out of disk space; free some, or set cache_dir")
    if len(output) > _WORDS_KEPT:
        output = f"{output[: _WORDS_KEPT * 2 // 3]}\n...\n{output[-_WORDS_KEPT // 3 :]}"
    words = f": {output}" if output else ""
    if ending == "failed":
        return CompileError(f"{label} failed with status {status}{words}")
    if ending == "killed":
        return CompilerKilledError(f"{label} was killed ({cause}){words}")
    return CompileError(f"{label} crashed ({cause}){words}")
