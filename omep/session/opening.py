"""Makes a session that uses the provider: all that comes before and after ONNX Runtime's part."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from omep.errors import CompiledModelError, OmepWarning
from omep.native.platform.host import unsupported_platform
from omep.native.platform.libc import return_freed_memory
from omep.options import PROVIDER_NAME, Options, format_options, parse_options
from omep.planning import account
from omep.provider import plugin, probation
from omep.provider.creation import UNASKED, Creation, creating
from omep.provider.epcontext.shim_note import find_note
from omep.provider.library import is_shim_built
from omep.session.reports import CREATION
from omep.session.selection import CPU, ProviderList, is_set, without_ours

_WORTH_TRIMMING = 1 << 20
_warned: set[str] = set()


def open_session(
    session: Any,
    providers: ProviderList,
    create: Callable[[ProviderList], None],
    *,
    asked: bool = True,
    may_defer: bool = False,
) -> Creation:
    """``create`` is ONNX Runtime's part. Unless it is ``asked``, the provider compiles nothing."""
    settings = session._sess_options
    creation = Creation(threads=max(settings.intra_op_num_threads, 0) if settings else 0)
    creation.may_defer = may_defer
    creation.may_be_picked = not asked and not providers
    if not asked and providers:
        creation.abstain = UNASKED
    elif settings and settings.optimized_model_filepath:
        creation.abstain = "the session saves an optimised model, which cannot hold compiled nodes"
    # With no list, the session's options name its providers.
    listed = _make_ready(session, providers, creation) if providers else []
    with creating(creation):
        create(listed)
    if creation.requests:
        creation.report.state = "compiling"
    report = creation.report.build()
    if PROVIDER_NAME in session.get_providers() and (loaded := plugin.registered()):
        tidy_up(session._sess, loaded, creation)
        if creation.abstain == UNASKED and not report.regions:
            session._providers = [name for name in session._providers if name != PROVIDER_NAME]
            return creation
    elif not providers:
        return creation
    if creation.contexts and creation.config.get("ep.context_enable") == "1":
        _complete_saved_model(session, creation)
    setattr(session, CREATION, creation)
    account.record(session._model_path, report)
    return creation


def must_build_shim(options: Options) -> bool:
    """Or wait for a probe: either takes a second or more before the provider can load."""
    if plugin.registered() or unsupported_platform():
        return False
    return not is_shim_built(options.cache_dir) or probation.is_due(options.cache_dir)


def tidy_up(owner: object, loaded: plugin.Plugin, creation: Creation) -> None:
    """Free what a new session no longer needs, and the rest when ``owner`` goes."""
    weakref.finalize(owner, loaded.forget_closed_providers).atexit = False
    if creation.copied_bytes > _WORTH_TRIMMING:
        return_freed_memory()  # ONNX Runtime has just freed its own copy of the weights.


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


def do_without(error: Exception, model: str | bytes, options: Options) -> str:
    """Warn that the provider cannot load, or raise if the session cannot do without it."""
    if options.on_error == "raise":
        raise error
    if find_note(model):
        words = f"the model was compiled ahead for {PROVIDER_NAME}, which cannot load: {error}"
        raise CompiledModelError(words) from error
    return warn_unavailable(error)


def _make_ready(session: Any, providers: ProviderList, creation: Creation) -> ProviderList:
    """Check the options and load the plugin. The result is the list to give ONNX Runtime."""
    options = parse_options(next(given for name, given in providers if name == PROVIDER_NAME))
    # Unless it is listed, ONNX Runtime warns of every node that is left to it.
    cpu_allowed = not is_set(session._sess_options, "session.disable_cpu_ep_fallback")
    if cpu_allowed and CPU not in dict(providers):
        providers = [*providers, (CPU, {})]
    model = session._model_path or session._model_bytes
    note = find_note(model) if options.trust_compiled_model else None
    creation.compiled_model = note is not None
    try:
        if creation.may_defer and must_build_shim(options) and not find_note(model):
            creation.requests.append(b"")
            return without_ours(providers)
        plugin.register(options.cache_dir, note.library_for if note else None)
    except Exception as error:
        creation.report.notes.append(do_without(error, model, options))
        return without_ours(providers)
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
