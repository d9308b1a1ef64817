"""What passes between the Python code that makes a session and the provider's callbacks.

ONNX Runtime stands between the two on the stack. It tells the provider little of the session's
options, and passes no exception back.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from omep.native.interrupts import ctrl_c_deferred
from omep.native.platform.host import physical_cores
from omep.options import PROVIDER_NAME
from omep.provider.report_builder import ReportBuilder

if TYPE_CHECKING:
    from omep.provider.epcontext.writer import ContextNode

#: How provider options arrive among a session's configuration entries.
OPTION_PREFIX = f"ep.{PROVIDER_NAME.lower()}."
#: The one option of the provider's device. A user's own session options get it when the device is
#: added to them. When a policy picks the device, only the session's copy of them does.
ASKED_KEY = f"{OPTION_PREFIX}_asked"
UNASKED = "the session does not ask for the provider"


@dataclass
class Creation:
    #: The size of the session's pool; 0 for ONNX Runtime's default.
    threads: int = 0
    #: Why the provider must claim nothing, if it must not.
    abstain: str = ""
    #: Whether the user's own options lack ``ASKED_KEY``, and no list names the provider.
    may_be_picked: bool = False
    #: The session's configuration entries, which only the provider can list.
    config: dict[str, str] = field(default_factory=dict)
    #: Whether the model was compiled ahead, and is trusted.
    compiled_model: bool = False
    contexts: list[ContextNode] = field(default_factory=list)
    #: The size of the weights that regions have copied, and ONNX Runtime will free.
    copied_bytes: int = 0
    #: For each constant that has been seen, whether ``SessionOptions.add_initializer`` replaces it.
    replaced: dict[str, bool] = field(default_factory=dict)
    #: Whether compiles may be put off, and those that were. An empty one is for the shim alone.
    may_defer: bool = False
    requests: list[bytes] = field(default_factory=list)
    report: ReportBuilder = field(default_factory=ReportBuilder)
    #: The first exception of a callback.
    error: BaseException | None = None
    #: Whether a callback is where it can catch an exception.
    catching: bool = False

    @property
    def pool_size(self) -> int:
        """By default ONNX Runtime makes a thread for each physical core, whatever the affinity."""
        return self.threads or physical_cores()

    def replaces_any(self, names: Iterable[str]) -> bool:
        return any(map(self.replaced.get, names))

    def interrupt(self, error: BaseException) -> None:
        """A Ctrl-C during ONNX Runtime's own work surfaces on a callback's first line, where
        nothing can catch it. Hold it until something can."""
        if self.catching:
            raise error
        self.error = error


current: ContextVar[Creation | None] = ContextVar("omep_creation", default=None)


@contextmanager
def creating(creation: Creation) -> Iterator[None]:
    """Raises the callbacks' exception in place of whatever ONNX Runtime makes of it."""
    token = current.set(creation)
    try:
        with ctrl_c_deferred(creation.interrupt):
            yield
    except Exception:
        if creation.error is None:
            raise
    finally:
        current.reset(token)
    if creation.error is not None:
        try:
            raise creation.error
        finally:
            creation.error = None  # or its traceback would keep the failed session alive
