"""One line of progress for long work, shown only on a terminal."""

from __future__ import annotations

import contextlib
import shutil
import sys
import threading
from collections.abc import Callable, Iterator

from omep.report import printable

_DELAY_SECONDS = 0.5
_lines: list[list[str]] = []
_lock = threading.Lock()


@contextlib.contextmanager
def progress(text: str) -> Iterator[Callable[[str], None]]:
    """Yields a function that changes the text. Nested work shows its own text meanwhile."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda _: None
        return
    line = [text]
    with _lock:
        _lines.append(line)
        outermost = len(_lines) == 1
    done = threading.Event()
    painter = threading.Thread(target=_paint, args=(done,), daemon=True)
    if outermost:
        painter.start()
    try:
        yield line.append
    finally:
        done.set()
        if outermost:
            painter.join()
        with _lock:
            _lines[:] = [other for other in _lines if other is not line]


def _paint(done: threading.Event) -> None:
    """Twice a second, which is too seldom to disturb a timing."""
    ticks = 0
    while not done.wait(_DELAY_SECONDS):
        ticks += 1
        with _lock:
            text = printable(_lines[-1][-1])
        width = shutil.get_terminal_size().columns - 1
        sys.stderr.write(f"\r{f'omep: {text} ({ticks * _DELAY_SECONDS:.0f} s)'[:width]}\x1b[K")
        sys.stderr.flush()
    if ticks:
        sys.stderr.write("\r\x1b[K")
        sys.stderr.flush()
