"""What a session remembers of how it was made."""

from __future__ import annotations

import weakref

from omep.options import PROVIDER_NAME
from omep.provider.creation import Creation
from omep.report import Report

#: The attribute of a session that uses the provider.
CREATION = "_omep_creation"
#: The models of onnxruntime-genai take no attributes.
genai_creations: weakref.WeakKeyDictionary[object, Creation] = weakref.WeakKeyDictionary()


def creation_of(session: object) -> Creation | None:
    """``None`` for a session that does not use the provider."""
    if any(cls.__module__.startswith("onnxruntime_genai") for cls in type(session).__mro__):
        return genai_creations.get(session)
    if not hasattr(session, "get_providers"):
        raise TypeError(f"a {type(session).__name__} is not a session of ONNX Runtime's")
    return getattr(session, CREATION, None)


def report_of(session: object) -> Report:
    if creation := creation_of(session):
        return creation.report.build()
    return Report(notes=(f"{PROVIDER_NAME} is not among the session's providers.",))
