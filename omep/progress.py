"""A line of progress for long work, on a terminal. Elsewhere, very long work says it goes on."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from omep.report import printable

#: Before the line appears, and between its updates: too seldom to disturb a timing.
_DELAY_SECONDS = 0.5
#: Between the lines that a log or a notebook gets.
_LOG_SECONDS = 30.0


@functools.cache
def _line_class() -> Any:
    from tqdm import tqdm  # A warm start shows no progress, and need not wait for the import.

    line = type("Line", (tqdm,), {"monitor_interval": 0})
    # tqdm's own lock would fix the program's start method for multiprocessing.
    line.set_lock(threading.RLock())  # type: ignore[attr-defined]
    return line


@contextlib.contextmanager
def _repeating(action: Callable[[], object], seconds: float) -> Iterator[None]:
    done = threading.Event()

    def tick() -> None:
        while not done.wait(seconds):
            action()

    clock = threading.Thread(target=tick, daemon=True)
    clock.start()
    try:
        yield
    finally:
        done.set()
        clock.join()


@contextlib.contextmanager
def progress(text: str, *, logged: bool = False) -> Iterator[Callable[[str], None]]:
    """Yields a function that changes the text. Nested work gets a line of its own.

    Without a terminal, only ``logged`` work prints anything.
    """
    if sys.stderr is None or not sys.stderr.isatty():
        started = time.monotonic()

        def log() -> None:
            seconds = time.monotonic() - started
            print(f"omep: still {printable(text)} ({seconds:.0f} s)", file=sys.stderr, flush=True)

        with _repeating(log, _LOG_SECONDS) if logged and sys.stderr else contextlib.nullcontext():
            yield lambda _: None
        return
    line = _line_class()(
        desc=printable(text),
        bar_format="omep: {desc} ({elapsed_s:.0f} s)",
        delay=_DELAY_SECONDS,
        leave=False,
        dynamic_ncols=True,
    )
    with contextlib.closing(line), _repeating(line.update, _DELAY_SECONDS):
        yield lambda changed: line.set_description_str(printable(changed), refresh=False)
