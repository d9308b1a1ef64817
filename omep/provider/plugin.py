"""Registers the shim with ONNX Runtime, and answers its callbacks.

The hook runs this module from within ``import onnxruntime``, so it imports that, and all that
only a session needs, late.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omep._forks import HoldForks
from omep._version import __version__
from omep.errors import OmepError
from omep.native.platform.host import unsupported_platform
from omep.options import PROVIDER_NAME
from omep.provider import abi
from omep.provider.creation import Creation, current
from omep.provider.library import CarriedShim, load_shim
from omep.provider.probation import require_working_system

if TYPE_CHECKING:
    from omep.provider.provider import Provider

OLDEST_ONNXRUNTIME = (1, 25)


@dataclass
class _Session:
    creation: Creation
    #: ``None`` if it could not be made.
    provider: Provider | None = None


class Plugin:
    """No exception may leave a callback, for ctypes would swallow it."""

    def __init__(self, shim: ctypes.CDLL) -> None:
        self._shim = shim
        #: By the address of the shim's provider.
        self._sessions: dict[int, _Session] = {}
        abi.declare(shim)
        self._callbacks = abi.Callbacks(
            abi.Open(self._open),
            abi.Claim(self._claim),
            abi.Accept(self._accept),
            ctypes.cast(ctypes.pythonapi.PyErr_SetInterrupt, ctypes.c_void_p),
        )
        shim.omep_install(ctypes.byref(self._callbacks), __version__.encode())

    def forget_closed_providers(self) -> None:
        """The shim cannot call Python when a session is released, so Python comes to look."""
        with _lock:
            for address in list(self._sessions):
                # The garbage collector may call this again from within.
                closed = address in self._sessions and self._shim.omep_is_closed(address)
                if closed and (session := self._sessions.pop(address, None)):
                    if session.provider:
                        session.provider.claims.discard()
                    self._shim.omep_free_provider(address)

    def _open(self, status: Any, address: int, session_options: int) -> None:
        session = self._sessions[address] = _Session(current.get() or Creation())

        def open_provider() -> None:
            from omep.provider.provider import Provider

            session.provider = Provider(self._shim, address, session_options, session.creation)
            self.forget_closed_providers()

        # After an error here Python would retry on the CPU, so it waits for ``_accept``.
        _attempt(session.creation, open_provider)
        status[0] = None

    def _claim(self, status: Any, address: int, graph: int, support: int) -> None:
        session = self._sessions[address]

        def claim() -> None:
            assert session.provider
            session.provider.claim(graph, support)

        if not _attempt(session.creation, claim):
            with contextlib.suppress(Exception):
                from omep.provider.claims import claim_to_fail

                claim_to_fail(self._shim, graph, support)
        status[0] = None

    def _accept(
        self, status: Any, address: int, graph: int, fused_node: int, region: Any, context: Any
    ) -> None:
        session = self._sessions[address]

        def accept() -> None:
            assert session.provider
            region[0], context[0] = session.provider.accept(graph, fused_node)

        if _attempt(session.creation, accept):
            status[0] = None
            return
        error = session.creation.error
        if isinstance(error, KeyboardInterrupt) and current.get() is None:
            return  # Nobody waits to raise it, so leave that to the shim.
        status[0] = self._shim.omep_new_error(f"{PROVIDER_NAME}: {error}".encode(errors="replace"))


def _attempt(creation: Creation, step: Callable[[], None]) -> bool:
    """Whether the step and all before it went well."""
    try:
        try:
            creation.catching = True
            if creation.error is None:
                with HoldForks():
                    step()
        finally:
            creation.catching = False
    except BaseException as error:
        creation.error = error
    return creation.error is None


_lock = threading.RLock()
#: By the name of the package whose ONNX Runtime has it.
_plugins: dict[str, Plugin] = {}


def _renew_lock() -> None:
    """The thread that held it at a fork does not exist in the child."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def registered() -> Plugin | None:
    return _plugins.get("onnxruntime")


def register(cache_dir: Path | None = None, carried: CarriedShim | None = None) -> Plugin:
    """Make the provider's name known to ONNX Runtime, or raise the reason why it cannot be."""
    import onnxruntime

    if reason := _too_old(onnxruntime.__version__):
        raise OmepError(reason)
    return register_with(onnxruntime, cache_dir, carried)


def register_with(package: Any, cache_dir: Path | None, carried: CarriedShim | None) -> Plugin:
    """The same for any package with a copy of ONNX Runtime.

    Each gets its own copy of the shim, which holds that ONNX Runtime's table of functions.
    """
    with _lock:
        if reason := unsupported_platform():
            raise OmepError(reason)
        if package.__name__ not in _plugins:
            require_working_system(cache_dir)
            shim = load_shim(cache_dir, carried)
            plugin = Plugin(shim)
            package.register_execution_provider_library(PROVIDER_NAME, shim._name)
            _plugins[package.__name__] = plugin
        return _plugins[package.__name__]


def _too_old(version: str) -> str | None:
    if tuple(int(part) for part in version.split(".")[:3] if part.isdecimal()) < OLDEST_ONNXRUNTIME:
        oldest = ".".join(map(str, OLDEST_ONNXRUNTIME))
        return f"onnxruntime {version} is too old: run `pip install 'onnxruntime>={oldest}'`"
    return None
