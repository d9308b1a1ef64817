"""Wraps the one method with which ONNX Runtime's class makes and remakes its sessions.

The class is patched in place, because libraries import it by name and check ``isinstance``.
A session that does not use the provider is made exactly as before. The hook runs this module
from within ``import onnxruntime``, so its top level must not import that.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from omep.errors import OmepWarning
from omep.native.platform.libc import return_freed_memory
from omep.options import PROVIDER_NAME, Options, format_options, parse_options
from omep.planning import account
from omep.provider import plugin
from omep.provider.creation import Creation, creating, current
from omep.provider.epcontext.shim_note import find_note
from omep.report import Report
from omep.session.preload import hook

CPU = "CPUExecutionProvider"
#: Azure's provider is in every wheel, and runs no standard operator.
_NO_ACCELERATORS = {CPU, "AzureExecutionProvider", PROVIDER_NAME}
_WORTH_TRIMMING = 1 << 20
Providers = list[tuple[str, dict[Any, Any]]]

_warned: set[str] = set()


def patch_onnxruntime() -> None:
    import onnxruntime

    original = onnxruntime.InferenceSession._create_inference_session
    if getattr(original, "patched_by_omep", False):
        return

    @functools.wraps(original)
    def create(session: Any, providers: Any, provider_options: Any, *args: Any, **kw: Any) -> None:
        vars(session).pop("_omep_creation", None)
        chosen = _choose_providers(session, providers, provider_options)
        if chosen is None:
            original(session, providers, provider_options, *args, **kw)
            return
        try:
            _create(session, chosen, lambda listed: original(session, listed, None, *args, **kw))
        except Exception as error:
            # After a ValueError or a RuntimeError, ONNX Runtime's class would retry on the CPU.
            if type(error).__module__.startswith("omep"):
                session._enable_fallback = False
            raise

    create.patched_by_omep = True  # type: ignore[attr-defined]
    onnxruntime.InferenceSession._create_inference_session = create


def creation_of(session: Any) -> Creation | None:
    """``None`` for a session that does not use the provider."""
    return getattr(session, "_omep_creation", None)


def report_of(session: Any) -> Report:
    if creation := creation_of(session):
        return creation.ledger.report()
    return Report(notes=(f"{PROVIDER_NAME} is not among the session's providers.",))


def warn_unavailable(error: Exception) -> str:
    """Say once in a process why the provider cannot load."""
    message = (
        f"{PROVIDER_NAME} cannot load, so models run on ONNX Runtime alone: "
        f"{str(error).rstrip('.')}. `omep doctor` checks the installation."
    )
    if message not in _warned:
        warnings.warn(message, OmepWarning, stacklevel=2)
        _warned.add(message)
    return message


def _pair_up(providers: Any, provider_options: Any) -> Providers | None:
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


def _choose_providers(session: Any, providers: Any, provider_options: Any) -> Providers | None:
    """The providers of a session that may use ours; ``None`` for any other session."""
    pairs = _pair_up(providers, provider_options)
    settings = session._sess_options
    if pairs is None:
        return None
    if not pairs and settings is not None and settings.has_providers():
        return [] if plugin.registered() else None
    ours = [pair for pair in pairs if pair[0] == PROVIDER_NAME]
    if getattr(session, "_omep_by_default", False):
        return (pairs if ours else None) if pairs else [(PROVIDER_NAME, {})]
    retrying = providers is getattr(session, "_fallback_providers", ())
    if hook.takes_every_session() and not retrying and _is_plain_cpu_session(settings, pairs):
        return [*(ours or [(PROVIDER_NAME, {})]), *(pair for pair in pairs if pair not in ours)]
    return pairs if ours else None


def _is_plain_cpu_session(settings: Any, providers: Providers) -> bool:
    import onnxruntime

    if current.get() is not None:  # omep's own reference for another session
        return False
    if set(dict(providers)).intersection(onnxruntime.get_available_providers()) - _NO_ACCELERATORS:
        return False
    return settings is None or not (
        settings.optimized_model_filepath or _is_set(settings, "ep.context_enable")
    )


def _is_set(settings: Any, key: str) -> bool:
    try:
        return settings is not None and settings.get_session_config_entry(key) == "1"
    except RuntimeError:
        return False


def _create(session: Any, providers: Providers, create: Callable[[Providers], None]) -> None:
    settings = session._sess_options
    creation = Creation(threads=max(settings.intra_op_num_threads, 0) if settings else 0)
    if settings and settings.optimized_model_filepath:
        creation.abstain = "the session saves an optimised model, which cannot hold compiled nodes"
    # With no list, the session's options name its providers.
    listed = _make_ready(session, providers, creation) if providers else []
    with creating(creation):
        create(listed)
    if PROVIDER_NAME in session.get_providers() and (loaded := plugin.registered()):
        weakref.finalize(session._sess, loaded.forget_closed_providers).atexit = False
        if creation.copied_bytes > _WORTH_TRIMMING:
            return_freed_memory()  # ONNX Runtime has just freed its own copy of the weights.
    elif not providers:
        return
    if creation.contexts and creation.config.get("ep.context_enable") == "1":
        _complete_saved_model(session, creation)
    session._omep_creation = creation
    account.record(session._model_path, creation.ledger.report())


def _make_ready(session: Any, providers: Providers, creation: Creation) -> Providers:
    """Check the options and load the plugin. The result is the list to give ONNX Runtime."""
    options = parse_options(next(given for name, given in providers if name == PROVIDER_NAME))
    # Unless it is listed, ONNX Runtime warns of every node that is left to it.
    cpu_allowed = not _is_set(session._sess_options, "session.disable_cpu_ep_fallback")
    if cpu_allowed and CPU not in dict(providers):
        providers = [*providers, (CPU, {})]
    model = session._model_path or session._model_bytes
    note = find_note(model) if options.trust_compiled_model else None
    creation.compiled_model = note is not None
    try:
        plugin.register(options.cache_dir, note)
    except Exception as error:
        if options.on_error == "raise":
            raise
        creation.ledger.notes.append(warn_unavailable(error))
        return [pair for pair in providers if pair[0] != PROVIDER_NAME]
    return [_as_text(name, given, options) for name, given in providers]


def _complete_saved_model(session: Any, creation: Creation) -> None:
    from omep.provider.epcontext.splicing import declare_outputs

    model = Path(session._model_path or "model")
    path = Path(
        creation.config.get("ep.context_file_path") or model.with_name(f"{model.stem}_ctx.onnx")
    )
    if path.is_file():
        declare_outputs(path, creation.contexts)


def _as_text(name: str, given: Mapping[Any, Any], options: Options) -> tuple[str, dict[Any, Any]]:
    """ONNX Runtime would pass on a list of op types, or ``None``, as its ``repr``."""
    if name != PROVIDER_NAME:
        return name, dict(given)
    texts = format_options(options)
    plain = {
        key: "" if isinstance(value, list | tuple | set | frozenset) else value
        for key, value in given.items()
        if value is not None
    }
    return name, {key: texts.get(key, value) for key, value in plain.items()}
