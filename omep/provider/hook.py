"""The preload hook: ``import onnxruntime`` alone makes the provider's name work."""

import os

VARIABLE = "OMEP_ENABLE"


def enable() -> None:
    if os.environ.get(VARIABLE) != "all":
        os.environ[VARIABLE] = "1"
    activate()


def activate() -> None:
    from omep.provider import plugin, sessions

    sessions.patch_onnxruntime()
    try:
        plugin.register()
    except Exception as error:
        sessions.warn_unavailable(error)
