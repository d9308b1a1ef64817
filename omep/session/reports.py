"""What a session remembers of how it was made."""

from __future__ import annotations

from omep.options import PROVIDER_NAME
from omep.provider.creation import Creation
from omep.report import Report

#: The attribute of a session that uses the provider.
CREATION = "_omep_creation"


def creation_of(session: object) -> Creation | None:
    """``None`` for a session that does not use the provider."""
    return getattr(session, CREATION, None)


def report_of(session: object) -> Report:
    if creation := creation_of(session):
        return creation.report.build()
    if not hasattr(session, "get_providers"):
        raise TypeError(f"a {type(session).__name__} is not a session of ONNX Runtime's")
    return Report(notes=(f"{PROVIDER_NAME} is not among the session's providers.",))
