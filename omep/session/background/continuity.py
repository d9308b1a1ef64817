"""Keeps what a caller holds working when the native session inside its session is replaced."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import onnxruntime

_RUNS = ("run", "run_async", "run_with_iobinding", "run_with_ort_values", "run_with_ortvaluevector")


def prepare_for_replacement(session: Any) -> None:
    _tie_bindings_to_their_sessions()
    _override(session, "run_with_iobinding", _run_any_binding)
    _override(session, "run_async", _run_async_and_hold)
    if hasattr(session, "create_ortvalue_from_shape_and_type"):
        _override(session, "create_ortvalue_from_shape_and_type", _value_of_no_session)


def before_each_run(session: Any, action: Callable[[], None]) -> None:
    def act_and_run(_: Any, run: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        action()
        return run(*args, **kw)

    for name in _RUNS:
        _override(session, name, act_and_run)


def _override(session: Any, name: str, method: Callable[..., Any]) -> None:
    """The method gets the session, then the one that it hides. No cycle keeps the session alive."""
    reference, hidden = weakref.ref(session), vars(session).get(name)

    def call(*args: Any, **kw: Any) -> Any:
        alive = reference()
        if alive is None:
            raise ReferenceError(f"the session of this {name} is gone")
        return method(alive, hidden or getattr(type(alive), name).__get__(alive), *args, **kw)

    setattr(session, name, call)


@functools.cache
def _tie_bindings_to_their_sessions() -> None:
    """A binding points into its native session, which older releases do not keep alive for it."""
    original = onnxruntime.IOBinding.__init__

    @functools.wraps(original)
    def create(binding: Any, session: Any) -> None:
        before = session._sess
        original(binding, session)
        binding._omep_natives = before, session._sess
        binding._omep_owner = weakref.ref(session)

    onnxruntime.IOBinding.__init__ = create


def _run_any_binding(
    session: Any, run: Callable[..., None], iobinding: Any, run_options: Any = None
) -> None:
    """ONNX Runtime refuses a binding of another native session, though on the CPU it works."""
    owner = getattr(iobinding, "_omep_owner", None)
    if owner and owner() is session:
        session._sess.run_with_iobinding(iobinding._iobinding, run_options)
    else:
        run(iobinding, run_options)


def _run_async_and_hold(session: Any, run: Callable[..., Any], *args: Any, **kw: Any) -> Any:
    """Nothing says when such a run has let go of its native session, so that one stays."""
    vars(session).setdefault("_omep_used_async", set()).add(session._sess)
    return run(*args, **kw)


def _value_of_no_session(session: Any, create: Any, *args: Any, **kw: Any) -> Any:
    """A value from a session's allocator could be used with that native session alone."""
    return onnxruntime.OrtValue.ortvalue_from_shape_and_type(*args, **kw)
