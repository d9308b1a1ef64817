"""A line of progress for long work, shown only on a terminal."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from omep.report import printable

#: Before the line appears, and between its updates: too seldom to disturb a timing.
_DELAY_SECONDS = 0.5


@functools.cache
def _line_class() -> Any:
    from tqdm import tqdm  # A warm start shows no progress, and need not wait for the import.

    line = type("Line", (tqdm,), {"monitor_interval": 0})
    # tqdm's own lock would fix the program's start method for multiprocessing.
    line.set_lock(threading.RLock())  # type: ignore[attr-defined]
    return line


@contextlib.contextmanager
def progress(text: str) -> Iterator[Callable[[str], None]]:
    """Yields a function that changes the text. Nested work gets a line of its own."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda _: None
        return
    line = _line_class()(
        desc=printable(text),
        bar_format="omep: {desc} ({elapsed_s:.0f} s)",
        delay=_DELAY_SECONDS,
        leave=False,
        dynamic_ncols=True,
    )
    done = threading.Event()

    def tick() -> None:
        while not done.wait(_DELAY_SECONDS):
            line.update()

    clock = threading.Thread(target=tick, daemon=True)
    clock.start()
    try:
        yield lambda changed: line.set_description_str(printable(changed), refresh=False)
    finally:
        done.set()
        clock.join()
        line.close()
