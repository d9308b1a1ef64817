"""Waits for the child's compile, makes the session again from the cache, and swaps it in."""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnxruntime
import onnxruntime.datasets

from omep._forks import HoldForks
from omep.errors import CompileError, OmepError, OmepWarning
from omep.native.platform.children import child
from omep.options import OPTION_TABLE, PROVIDER_NAME, format_options, parse_options
from omep.provider.creation import Creation
from omep.session.background import continuity
from omep.session.opening import open_session
from omep.session.pickling import ModelFile
from omep.session.reports import CREATION, creation_of
from omep.session.selection import CPU, MUST_WAIT_KEY, ProviderList, is_set

#: ONNX Runtime's own way to make a session: it takes the session, providers and their options.
Stock = Callable[[Any, Any, Any], None]

#: For the shim, for the graph, and for graphs that ONNX Runtime offers only after other claims.
_MOST_ROUNDS = 4
_POLL_SECONDS = 0.1
_MUST_WAIT_KEYS = (MUST_WAIT_KEY, "ep.context_enable", "session.disable_cpu_ep_fallback")

_pending: set[_Changeover] = set()
_exiting = threading.Event()


def open_in_background(session: Any, providers: ProviderList, stock: Stock) -> None:
    model = session._model_path and ModelFile.at(session._model_path)
    obstacle = _why_it_must_wait(session, providers, stock)
    creation = open_session(
        session, providers, lambda listed: stock(session, listed, None), may_defer=not obstacle
    )
    if obstacle:
        creation.report.notes.append(f"startup=background does not apply, for {obstacle}.")
    if creation.requests:
        continuity.prepare_for_replacement(session)
        _Changeover(session, creation, providers, stock, model).start()


def _why_it_must_wait(session: Any, providers: ProviderList, stock: Stock) -> str:
    settings = session._sess_options
    if dict(providers).keys() - {PROVIDER_NAME, CPU}:
        return "the session has other providers"
    if settings is None:
        return ""
    if settings.enable_profiling:
        return "the session is profiled"
    if settings.optimized_model_filepath or any(is_set(settings, k) for k in _MUST_WAIT_KEYS):
        return "the session's settings need its regions at once"
    # Such weights may be freed as soon as the session is made. Nothing lists them, but a model
    # that lacks them fails to open.
    probe = _twin_of(session, settings, onnxruntime.datasets.get_example("sigmoid.onnx"))
    try:
        stock(probe, None if settings.has_providers() else [CPU], None)
    except Exception:  # ONNX Runtime's errors have no common base.
        return "the session's options hold weights"
    return ""


def _twin_of(session: Any, settings: Any, path: str | None) -> Any:
    twin = object.__new__(onnxruntime.InferenceSession)
    vars(twin).update(vars(session), _sess_options=settings, _model_path=path)
    return twin


class _Changeover:
    def __init__(
        self,
        session: Any,
        creation: Creation,
        providers: ProviderList,
        stock: Stock,
        model: ModelFile | None,
    ) -> None:
        self._session, self._creation = weakref.ref(session), creation
        self._stock, self._model = stock, model
        # As text, the options no longer depend on the environment or the working folder.
        options = parse_options(dict(providers)[PROVIDER_NAME])
        fixed = {option.name: "" for option in OPTION_TABLE} | format_options(options)
        fixed["on_error"] = "fallback"  # Nobody is left to catch an error.
        self._providers = [(n, fixed if n == PROVIDER_NAME else given) for n, given in providers]
        self._cache_dir = options.cache_dir
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()

    def start(self) -> None:
        with self._starting:
            if self._thread is None:
                _pending.add(self)
                self._thread = threading.Thread(target=self._run, name="omep-startup", daemon=True)
                self._thread.start()

    def join(self) -> None:
        if self._thread:
            self._thread.join()

    def resume_after_fork(self) -> None:
        """The thread is gone. Most forks never use the session, so another waits for a run."""
        self._thread, self._starting = None, threading.Lock()
        if session := self._session():
            # Freeing it would wait for the threads of its pool, which a fork does not have.
            session._omep_inherited = session._sess
            continuity.before_each_run(session, self.start)

    def _run(self) -> None:
        try:
            requests = self._creation.requests
            for _ in range(_MOST_ROUNDS):
                self._compile(requests)
                with HoldForks():
                    if _exiting.is_set() or not (requests := self._change_over()):
                        return
            raise OmepError("what was compiled did not stay in the cache")
        except Exception as error:
            words = f"omep could not compile in the background, so ONNX Runtime runs all: {error}"
            self._creation.report.notes.append(words)
            if self._is_wanted() and not _exiting.is_set():
                warnings.warn(words, OmepWarning, stacklevel=1)
        finally:
            # After a change-over, it is the new report that the session shows.
            self._creation.report.state = "failed"
            _pending.discard(self)

    def _is_wanted(self) -> bool:
        """``set_providers`` makes the session anew."""
        return (session := self._session()) is not None and creation_of(session) is self._creation

    def _compile(self, requests: Sequence[bytes]) -> None:
        variables = {**os.environ, "OMEP_ENABLE": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
        argv = [sys.executable, "-P", "-m", f"{__package__}.worker", str(self._cache_dir or "")]
        with contextlib.ExitStack() as stack:
            # A fork in the middle of this would keep the child's pipe open.
            with HoldForks():
                folder = Path(tempfile.mkdtemp(prefix="omep-"))
                stack.callback(_remove, folder, os.getpid())
                for number, request in enumerate(filter(None, requests)):
                    (folder / str(number)).write_bytes(request)
                    argv.append(str(folder / str(number)))
                process = stack.enter_context(child(argv, env=variables, has_children=True))
            while process.returncode is None and not _exiting.is_set():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    words = process.communicate(timeout=_POLL_SECONDS)[0].decode(errors="replace")
                    if process.returncode:
                        raise CompileError(words.strip() or f"status {process.returncode}")

    def _change_over(self) -> list[bytes]:
        """The result is what must be compiled first."""
        session = self._session()
        if session is None or not self._is_wanted():
            return []
        # The session's own copy of its options, which the user cannot have changed since, has
        # lost their custom operators.
        try:
            changes = self._remake(session, session._sess_options)
        except Exception as error:  # ONNX Runtime's errors have no common base.
            if "not a registered function/op" not in str(error):
                raise
            changes = self._remake(session, session._sess_options_initial)
        if self._model and ModelFile.at(self._model.path) != self._model:
            raise OmepError(f"{self._model.path} has changed since the session read it")
        made: Creation = changes[CREATION]
        if not made.requests and self._is_wanted():
            # Runs in flight hold the old native session, which goes when the last of them ends.
            vars(session).update(changes)
        return made.requests

    def _remake(self, session: Any, settings: Any) -> dict[str, Any]:
        """The attributes that ONNX Runtime sets when it makes the session again."""
        twin = _twin_of(session, settings, self._model.path if self._model else None)
        before = dict(vars(twin))
        open_session(
            twin, self._providers, lambda listed: self._stock(twin, listed, None), may_defer=True
        )
        return {name: new for name, new in vars(twin).items() if new is not before.get(name)}


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


@atexit.register
def _stop_all() -> None:
    """Python must not go while a thread is inside ONNX Runtime."""
    _exiting.set()
    for changeover in list(_pending):
        changeover.join()


def _resume_all() -> None:
    for changeover in _pending:
        changeover.resume_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_all)
