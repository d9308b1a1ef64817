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
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omep._version import __version__
from omep.errors import OmepError
from omep.native.platform.host import unsupported_platform
from omep.options import PROVIDER_NAME
from omep.provider import abi, creation
from omep.provider.epcontext.shim_note import ShimNote
from omep.provider.library import load_shim

if TYPE_CHECKING:
    from omep.provider.provider import Provider

OLDEST_ONNXRUNTIME = (1, 25)


class Plugin:
    def __init__(self, shim: ctypes.CDLL) -> None:
        self._shim = shim
        self._providers: dict[int, Provider] = {}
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
            for address in list(self._providers):
                # The garbage collector may call this again from within.
                closed = address in self._providers and self._shim.omep_is_closed(address)
                if closed and (provider := self._providers.pop(address, None)):
                    provider.discard_claims()
                    self._shim.omep_free_provider(address)

    def _open(self, status: Any, address: int, session_options: int) -> None:
        from omep.provider.provider import Provider

        provider = Provider(self._shim, address, creation.current.get() or creation.Creation())
        self._providers[address] = provider
        # After an error here Python would retry on the CPU, so it waits for ``_accept``.
        _attempt(provider, lambda: provider.configure(session_options))
        _attempt(provider, self.forget_closed_providers)
        status[0] = None

    def _claim(self, status: Any, address: int, graph: int, support: int) -> None:
        provider = self._providers[address]
        if not _attempt(provider, lambda: provider.claim(graph, support)):
            with contextlib.suppress(Exception):
                provider.claim_to_fail(graph, support)
        status[0] = None

    def _accept(
        self, status: Any, address: int, graph: int, fused_node: int, region: Any, context: Any
    ) -> None:
        provider = self._providers[address]

        def accept() -> None:
            accepted, context[0] = provider.accept(graph, fused_node)
            region[0] = accepted.address

        if _attempt(provider, accept):
            status[0] = None
            return
        error = provider.creation.error
        if isinstance(error, KeyboardInterrupt) and creation.current.get() is None:
            return  # Nobody waits to raise it, so leave that to the shim.
        status[0] = self._shim.omep_new_error(f"{PROVIDER_NAME}: {error}".encode(errors="replace"))


def _attempt(provider: Provider, step: Callable[[], None]) -> bool:
    """Whether the step and all before it went well. ctypes would swallow an exception."""
    state = provider.creation
    try:
        try:
            state.catching = True
            if state.error is None:
                step()
        finally:
            state.catching = False
    except BaseException as error:
        state.error = error
    return state.error is None


_lock = threading.RLock()
_plugin: Plugin | None = None


def _renew_lock() -> None:
    """The thread that held it at a fork does not exist in the child."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def registered() -> Plugin | None:
    return _plugin


def register(cache_dir: Path | None = None, trusted: ShimNote | None = None) -> Plugin:
    """Make the provider's name known to ONNX Runtime, or raise the reason why it cannot be."""
    import onnxruntime

    global _plugin
    with _lock:
        if reason := unsupported_platform() or _too_old(onnxruntime.__version__):
            raise OmepError(reason)
        if _plugin is None:
            shim = load_shim(cache_dir, trusted)
            plugin = Plugin(shim)
            onnxruntime.register_execution_provider_library(PROVIDER_NAME, shim._name)
            _plugin = plugin
        return _plugin


def _too_old(version: str) -> str | None:
    if tuple(int(part) for part in version.split(".")[:3] if part.isdecimal()) < OLDEST_ONNXRUNTIME:
        oldest = ".".join(map(str, OLDEST_ONNXRUNTIME))
        return f"onnxruntime {version} is too old: run `pip install 'onnxruntime>={oldest}'`"
    return None
