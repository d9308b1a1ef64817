"""Whether the provider goes into sessions that do not ask for it."""

import os

VARIABLE = "OMEP_ENABLE"
_own_sessions_spared = False


def takes_every_session() -> bool:
    return os.environ.get(VARIABLE, "").lower() == "all" and not _own_sessions_spared


def are_own_sessions_spared() -> bool:
    return _own_sessions_spared


def spare_own_sessions() -> None:
    """For omep's commands, whose reference sessions must stay ONNX Runtime's own."""
    global _own_sessions_spared
    _own_sessions_spared = True
