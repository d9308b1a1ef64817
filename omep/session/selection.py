"""Which sessions get the provider, and where in their list."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from omep.options import PROVIDER_NAME, parse_options
from omep.provider import creation
from omep.provider.epcontext.shim_note import find_note
from omep.session.enablement import are_own_sessions_spared, takes_every_session

CPU = "CPUExecutionProvider"
#: Azure's provider is in every wheel, and runs no standard operator.
_NO_ACCELERATORS = {CPU, "AzureExecutionProvider", PROVIDER_NAME}
#: A private session setting, for a caller that takes the native session out of the Python one.
MUST_WAIT_KEY = "omep.must_wait"
ProviderList = list[tuple[str, dict[Any, Any]]]


def pair_up(providers: Any, provider_options: Any) -> ProviderList | None:
    """Names with their options; ``None`` for arguments that ONNX Runtime will reject."""
    if not isinstance(providers, Sequence) or isinstance(providers, str):
        return [] if providers is None else None
    pairs: list[Any]
    if provider_options is None:
        pairs = [(entry, {}) if isinstance(entry, str) else entry for entry in providers]
    elif isinstance(provider_options, Sequence) and len(provider_options) == len(providers):
        pairs = list(zip(providers, provider_options, strict=True))
    else:
        return None
    well_formed = all(
        isinstance(pair, tuple)
        and len(pair) == 2
        and isinstance(pair[0], str)
        and isinstance(pair[1], dict)
        for pair in pairs
    )
    return pairs if well_formed else None


def choose_providers(session: Any, pairs: ProviderList, *, retrying: bool) -> ProviderList | None:
    """The providers of a session that may use ours; ``None`` for any other session.

    The list is empty if the session's options name its providers, or a policy for them.
    """
    settings = session._sess_options
    if not pairs and settings is not None and settings.has_providers():
        return []
    ours = [pair for pair in pairs if pair[0] == PROVIDER_NAME]
    if getattr(session, "_omep_by_default", False):
        return (pairs if ours else None) if pairs else [(PROVIDER_NAME, {})]
    if takes_every_session() and not retrying and _is_plain_cpu_session(session, pairs):
        return [*(ours or [(PROVIDER_NAME, {})]), *without_ours(pairs)]
    return pairs if ours else None


def without_ours(pairs: ProviderList) -> ProviderList:
    return [pair for pair in pairs if pair[0] != PROVIDER_NAME]


def options_ask_for_ours(session: Any) -> bool:
    """For an empty list. Each of ONNX Runtime's policies picks any plugin that is for the CPU."""
    return (
        is_set(session._sess_options, creation.ASKED_KEY)
        or getattr(session, "_omep_by_default", False)
        or (takes_every_session() and _is_plain_cpu_session(session, []))
    )


def wants_background(providers: ProviderList) -> bool:
    """omep's own commands time and check what is compiled, so they always wait for it."""
    given = dict(providers).get(PROVIDER_NAME)
    if given is None or are_own_sessions_spared():
        return False
    return parse_options(given).startup == "background"


def is_set(settings: Any, key: str) -> bool:
    try:
        return settings is not None and settings.get_session_config_entry(key) == "1"
    except RuntimeError:
        return False


def _is_plain_cpu_session(session: Any, providers: ProviderList) -> bool:
    import onnxruntime

    settings = session._sess_options
    if creation.current.get() is not None:  # omep's own reference for another session
        return False
    if set(dict(providers)).intersection(onnxruntime.get_available_providers()) - _NO_ACCELERATORS:
        return False
    if is_set(settings, "session.disable_model_compile"):
        return find_note(session._model_path or session._model_bytes) is not None
    return settings is None or not (
        settings.optimized_model_filepath or is_set(settings, "ep.context_enable")
    )
