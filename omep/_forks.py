"""Makes a fork wait while another thread is making a session.

That thread holds locks, Python's own for imports among them, which nothing would ever release in
the child. ``import omep`` loads this module, so it imports only what is built in.
"""

import os
import sys
from _thread import LockType, RLock, allocate_lock, get_ident

#: Held through a fork, so that no work starts meanwhile.
_gate = RLock()
#: For each thread that is at work, a lock that it holds until it is done.
_working: dict[int, LockType] = {}
_is_watching = False


class HoldForks:
    """A block that forks wait for. Blocks may nest, and many threads may be in them at once."""

    def __enter__(self) -> None:
        self._is_outermost = get_ident() not in _working
        if self._is_outermost:
            with _gate:
                _watch_forks()
                lock = _working[get_ident()] = allocate_lock()
                lock.acquire()

    def __exit__(self, *_: object) -> None:
        if self._is_outermost:
            _working.pop(get_ident()).release()


def _watch_forks() -> None:
    global _is_watching
    if not _is_watching and hasattr(os, "register_at_fork"):
        _is_watching = True
        os.register_at_fork(after_in_parent=_open_gate, after_in_child=_open_gate)
        # A ``before`` handler would wait too late: by then those of logging and of
        # concurrent.futures hold locks that the working thread needs.
        sys.addaudithook(_wait_before_fork)


def _wait_before_fork(event: str, _: object) -> None:
    if event in ("os.fork", "os.forkpty"):
        _gate.acquire()
        try:
            for thread, lock in list(_working.items()):
                if thread != get_ident():
                    with lock:
                        pass
        except BaseException:
            _gate.release()
            raise


def _open_gate() -> None:
    try:
        _gate.release()
    except RuntimeError:
        return  # A fork of subprocess's, which is not audited and runs no more of Python.
