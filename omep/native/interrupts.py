"""Deferring Ctrl-C through code in which an exception would be lost or do harm."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


@contextlib.contextmanager
def ctrl_c_deferred(take: Callable[[BaseException], None] | None = None) -> Iterator[None]:
    """What Ctrl-C raises in the block is raised after it, or else given to ``take`` at once."""
    previous = signal.getsignal(signal.SIGINT)
    if not callable(previous) or threading.current_thread() is not threading.main_thread():
        yield
        return
    deferred: list[BaseException] = []

    def handle(number: int, frame: FrameType | None) -> None:
        try:
            previous(number, frame)
        except BaseException as error:
            (take or deferred.append)(error)

    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if deferred:
            raise deferred[0]
