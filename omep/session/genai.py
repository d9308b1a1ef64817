"""The provider in onnxruntime-genai, which loads a copy of ONNX Runtime of its own.

Its ``Config`` cannot be read back, so its methods are wrapped to note what they are told.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omep._forks import HoldForks
from omep.options import PROVIDER_NAME, parse_options
from omep.planning import account
from omep.provider import plugin
from omep.provider.creation import Creation, creating
from omep.provider.epcontext.shim_note import find_note
from omep.session.enablement import takes_every_session
from omep.session.opening import do_without, tidy_up
from omep.session.reports import genai_creations

_MOST_DEFAULT_THREADS = 16


@dataclass
class _Notes:
    """What a ``Config`` has been told of its decoder."""

    folder: Path = field(default_factory=Path)
    file_name: str = ""
    #: Whether its file could be read, so that ``providers`` is complete.
    is_known: bool = False
    providers: dict[str, dict[str, str]] = field(default_factory=dict)
    #: By default, genai takes half of the logical CPUs.
    threads: int = min(max((os.cpu_count() or 1) // 2, 1), _MOST_DEFAULT_THREADS)

    def load(self, folder: str) -> None:
        self.folder = Path(folder)
        with contextlib.suppress(OSError, ValueError):
            self.overlay((self.folder / "genai_config.json").read_text("utf-8"))
            self.is_known = True

    def overlay(self, text: str) -> None:
        """It is for genai to say what is wrong with the text."""
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            decoder = json.loads(text).get("model", {}).get("decoder", {})
            settings = decoder.get("session_options", {})
            self.file_name = decoder.get("filename", self.file_name)
            self.threads = int(settings.get("intra_op_num_threads", self.threads))
            for entry in settings.get("provider_options", ()):
                for name, options in entry.items():
                    self.providers.setdefault(name, {}).update(options)

    def append_provider(self, name: str) -> None:
        self.providers.setdefault(name, {})

    def set_provider_option(self, name: str, key: str, value: str) -> None:
        self.providers.setdefault(name, {})[key] = value

    def clear_providers(self) -> None:
        self.providers.clear()

    @property
    def is_for_the_cpu(self) -> bool:
        return self.is_known and all(name.lower() == "cpu" for name in self.providers)


_notes: weakref.WeakKeyDictionary[Any, _Notes] = weakref.WeakKeyDictionary()


def patch_genai(genai: Any) -> None:
    """A model that does not use the provider is made exactly as before."""
    original = genai.Model.__init__
    if getattr(original, "patched_by_omep", False):
        return
    _note_calls(genai.Config, "__init__", _Notes.load)
    for name in ("overlay", "append_provider", "set_provider_option", "clear_providers"):
        _note_calls(genai.Config, name, getattr(_Notes, name))

    @functools.wraps(original)
    def create(model: Any, source: Any) -> None:
        if isinstance(source, str):
            (notes := _Notes()).load(source)
        else:
            notes = _notes.get(source, _Notes()) if isinstance(source, genai.Config) else _Notes()
        unasked = takes_every_session() and notes.is_for_the_cpu
        if not unasked and PROVIDER_NAME not in notes.providers:
            original(model, source)
            return
        config = genai.Config(source) if isinstance(source, str) else source
        if unasked:
            config.clear_providers()
            config.append_provider(PROVIDER_NAME)
        with HoldForks():
            _open_model(genai, model, config, lambda: original(model, config))

    create.patched_by_omep = True  # type: ignore[attr-defined]
    genai.Model.__init__ = create


def _note_calls(config_class: Any, name: str, note: Callable[..., None]) -> None:
    original = getattr(config_class, name)

    @functools.wraps(original)
    def method(config: Any, *arguments: Any) -> None:
        original(config, *arguments)
        note(_notes.setdefault(config, _Notes()), *map(os.fsdecode, arguments))

    setattr(config_class, name, method)


def _open_model(genai: Any, model: Any, config: Any, create: Callable[[], None]) -> None:
    notes = _notes[config]
    options = parse_options(notes.providers[PROVIDER_NAME])
    path = str(notes.folder / notes.file_name)
    shim_note = find_note(path) if options.trust_compiled_model else None
    creation = Creation(threads=max(notes.threads, 0), compiled_model=shim_note is not None)
    if options.startup == "background":
        creation.report.notes.append("startup=background does not apply to onnxruntime-genai.")
    carried = shim_note.library_for if shim_note else None
    try:
        loaded = plugin.register_with(genai, options.cache_dir, carried)
    except Exception as error:
        creation.report.notes.append(do_without(error, path, options))
        others = [name for name in notes.providers if name != PROVIDER_NAME]
        config.clear_providers()
        for name in others:
            config.append_provider(name)
        create()
    else:
        with creating(creation):
            create()
        tidy_up(model, loaded, creation)
    genai_creations[model] = creation
    account.record(path, creation.report.build())
