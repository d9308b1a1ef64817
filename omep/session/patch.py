"""Wraps the methods with which ONNX Runtime's classes make sessions and compiled models.

The class is patched in place, because libraries import it by name and check ``isinstance``.
A session that does not use the provider is made exactly as before. The hook runs this module
from within ``import onnxruntime``, so its top level must not import that.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from omep._forks import HoldForks
from omep.errors import OmepError
from omep.options import PROVIDER_NAME
from omep.provider import plugin
from omep.provider.creation import ASKED_KEY, Creation, creating
from omep.session import selection
from omep.session.opening import open_session
from omep.session.reports import CREATION

_METHOD = "_create_inference_session"

#: Each sees a model's path or else its bytes, and may answer with other bytes to open. The
#: session then gets the provider, if only for the nodes that ``host_nodes`` finds.
model_rewriters: list[Callable[[str | None, bytes | None], bytes | None]] = []


def patch_onnxruntime() -> OmepError | None:
    """Patch the class, once. The result says why this release's class cannot be patched."""
    import onnxruntime

    original = getattr(onnxruntime.InferenceSession, _METHOD, None)
    if original is None:
        return OmepError(
            f"onnxruntime {onnxruntime.__version__} has no InferenceSession.{_METHOD}, "
            "which omep needs: upgrade omep"
        )
    if getattr(original, "patched_by_omep", False):
        return None

    @functools.wraps(original)
    def create(session: Any, providers: Any, provider_options: Any, *args: Any, **kw: Any) -> None:
        vars(session).pop(CREATION, None)

        def stock(made: Any, *listed: Any) -> None:
            original(made, *listed, *args, **kw)

        try:
            _create(session, providers, provider_options, stock)
        except Exception as error:
            # After a ValueError or a RuntimeError, ONNX Runtime's class would retry on the CPU.
            if type(error).__module__.startswith("omep"):
                session._enable_fallback = False
            raise

    create.patched_by_omep = True  # type: ignore[attr-defined]
    setattr(onnxruntime.InferenceSession, _METHOD, create)
    _let_delegates_choose(onnxruntime.SessionOptions)
    _ignore_policies(onnxruntime.ModelCompiler)
    return None


def _let_delegates_choose(settings_class: Any) -> None:
    """A user's own function picks the provider on purpose, but options hide that they have one."""
    original = settings_class.set_provider_selection_policy_delegate

    @functools.wraps(original)
    def set_delegate(settings: Any, *args: Any, **kw: Any) -> None:
        original(settings, *args, **kw)
        if not selection.is_set(settings, ASKED_KEY):
            settings.add_session_config_entry(ASKED_KEY, "1")

    settings_class.set_provider_selection_policy_delegate = set_delegate


def _ignore_policies(compiler_class: Any) -> None:
    """A policy alone must not make a compiled model that only opens with omep."""
    original = compiler_class.__init__

    @functools.wraps(original)
    def initialize(compiler: Any, sess_options: Any, *args: Any, **kw: Any) -> None:
        original(compiler, sess_options, *args, **kw)
        compiler._omep_is_asked = selection.is_set(sess_options, ASKED_KEY)

    def wrap(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def compile_model(compiler: Any, *args: Any, **kw: Any) -> Any:
            if getattr(compiler, "_omep_is_asked", False):
                return method(compiler, *args, **kw)
            with creating(Creation(may_be_picked=True)):
                return method(compiler, *args, **kw)

        return compile_model

    compiler_class.__init__ = initialize
    for name in ("compile_to_bytes", "compile_to_file", "compile_to_stream"):
        setattr(compiler_class, name, wrap(getattr(compiler_class, name)))


def _create(
    session: Any, providers: Any, provider_options: Any, stock: Callable[[Any, Any, Any], None]
) -> None:
    pairs = selection.pair_up(providers, provider_options)
    if pairs is None:
        stock(session, providers, provider_options)
        return
    with _model_rewritten(session) as has_host_nodes:
        retrying = providers is getattr(session, "_fallback_providers", ())
        chosen = selection.choose_providers(session, pairs, retrying=retrying)
        if chosen == [] and not plugin.registered():
            chosen = None
        asked = bool(chosen) or (chosen == [] and selection.options_ask_for_ours(session))
        if chosen is None and has_host_nodes:
            chosen = [(PROVIDER_NAME, {}), *pairs]
        if chosen is None:
            stock(session, providers, provider_options)
            return
        with HoldForks():
            if not has_host_nodes and selection.wants_background(chosen):
                from omep.session.background.changeover import open_in_background

                open_in_background(session, chosen, stock)
            else:
                open_session(session, chosen, lambda ours: stock(session, ours, None), asked=asked)


@contextlib.contextmanager
def _model_rewritten(session: Any) -> Iterator[bool]:
    source = session._model_path, session._model_bytes
    content = next(filter(None, (rewrite(*source) for rewrite in model_rewriters)), None)
    if content:
        session._model_path, session._model_bytes = None, content
    try:
        yield bool(content)
    finally:
        session._model_path, session._model_bytes = source
