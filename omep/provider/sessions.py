"""Wraps the one method with which ONNX Runtime's class makes and remakes its sessions.

The class is patched in place, because libraries import it by name and check ``isinstance``.
A session that does not use the provider is made exactly as before.
"""

from __future__ import annotations

import ctypes
import functools
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnxruntime

from omep.errors import OmepWarning
from omep.options import PROVIDER_NAME, Options, format_options, parse_options
from omep.provider import plugin
from omep.provider.creation import Creation, creating
from omep.report import Report

CPU = "CPUExecutionProvider"
Providers = list[tuple[str, dict[Any, Any]]]

_warned: set[str] = set()


def patch_onnxruntime() -> None:
    original = onnxruntime.InferenceSession._create_inference_session
    if getattr(original, "patched_by_omep", False):
        return

    @functools.wraps(original)
    def create(session: Any, providers: Any, provider_options: Any, *args: Any, **kw: Any) -> None:
        vars(session).pop("_omep_ledger", None)
        chosen = _choose_providers(session, providers, provider_options)
        if chosen is None:
            original(session, providers, provider_options, *args, **kw)
        else:
            _create(session, chosen, lambda listed: original(session, listed, None, *args, **kw))

    create.patched_by_omep = True  # type: ignore[attr-defined]
    onnxruntime.InferenceSession._create_inference_session = create


def report_of(session: Any) -> Report:
    """The report of any session that was made after ``patch_onnxruntime``."""
    if ledger := getattr(session, "_omep_ledger", None):
        report: Report = ledger.report()
        return report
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
    """The providers of a session that uses ours; ``None`` for any other session."""
    pairs = _pair_up(providers, provider_options)
    if pairs is None:
        return None
    if PROVIDER_NAME in dict(pairs):
        return pairs
    settings = session._sess_options
    if not pairs and settings is not None and settings.has_providers():
        return None
    if not pairs and getattr(session, "_omep_by_default", False):
        return [(PROVIDER_NAME, {})]
    return None


def _config_entry(settings: Any, key: str) -> str:
    try:
        return str(settings.get_session_config_entry(key))
    except RuntimeError:
        return ""


def _create(session: Any, providers: Providers, create: Callable[[Providers], None]) -> None:
    settings = session._sess_options or onnxruntime.SessionOptions()
    creation = Creation(threads=max(settings.intra_op_num_threads, 0))
    if settings.optimized_model_filepath:
        creation.abstain = "the session saves an optimised model, which cannot hold compiled nodes"
    # Unless it is listed, ONNX Runtime warns of every node that is left to it.
    cpu_allowed = _config_entry(settings, "session.disable_cpu_ep_fallback") != "1"
    if cpu_allowed and CPU not in dict(providers):
        providers = [*providers, (CPU, {})]
    options = _fatal(session, lambda: parse_options(dict(providers)[PROVIDER_NAME]))
    loaded = _fatal(session, lambda: _load_plugin(options, creation))
    if loaded is None:
        create([pair for pair in providers if pair[0] != PROVIDER_NAME])
    else:
        try:
            with creating(creation):
                create([_as_text(name, given, options) for name, given in providers])
        finally:
            if creation.error is not None:
                session._enable_fallback = False
                creation.error = None
        weakref.finalize(session._sess, loaded.forget_closed_providers).atexit = False
        _return_freed_memory()
    session._omep_ledger = creation.ledger


def _fatal(session: Any, step: Callable[[], Any]) -> Any:
    """After a ValueError or a RuntimeError, ONNX Runtime's class would retry on the CPU."""
    try:
        return step()
    except Exception:
        session._enable_fallback = False
        raise


def _load_plugin(options: Options, creation: Creation) -> plugin.Plugin | None:
    try:
        return plugin.register(options.cache_dir)
    except Exception as error:
        if options.on_error == "raise":
            raise
        creation.ledger.notes.append(warn_unavailable(error))
        return None


def _as_text(name: str, given: Mapping[Any, Any], options: Options) -> tuple[str, dict[Any, Any]]:
    """ONNX Runtime would turn a list of op types, or ``None``, into its ``repr``."""
    if name != PROVIDER_NAME:
        return name, dict(given)
    texts = format_options(options)
    return name, {
        key: texts.get(key, _plain(value)) for key, value in given.items() if value is not None
    }


def _plain(value: Any) -> str:
    return "" if isinstance(value, list | tuple | set | frozenset) else str(value)


def _return_freed_memory() -> None:
    """ONNX Runtime has just freed its own copy of the weights."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
