"""What ``omep tune`` found, kept for later sessions.

A result is a record ``{"format": 1, "cpus": {CPU: {"basis": ..., "winner": ...}}}`` under the
fingerprint of each of the model's graphs. Later releases must go on reading format 1.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from omep._version import __version__
from omep.compilers.select import select_compiler
from omep.errors import OmepError
from omep.native.cache import Cache
from omep.native.cpu import host_cpu
from omep.options import Options

_FORMAT = 1
TUNED_OPTIONS = ("compiler", "placement", "compiler_path", "compiler_image", "compile_options")


@dataclass
class Trial:
    kernel_choices: tuple[tuple[str, str], ...]
    #: The fingerprints of the graphs that were planned meanwhile.
    graphs: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Advice:
    #: ``None`` if ORT won.
    options: Options | None
    note: str | None = None


_trial: ContextVar[Trial | None] = ContextVar("trial", default=None)


@contextlib.contextmanager
def trial(kernel_choices: tuple[tuple[str, str], ...] = ()) -> Iterator[Trial]:
    """Sessions made in the block use these choices, and no stored result."""
    token = _trial.set(current := Trial(kernel_choices))
    try:
        yield current
    finally:
        _trial.reset(token)


def _basis(winner: Options) -> dict[str, str]:
    """What the race depended on, besides the model and the CPU."""
    import onnxruntime

    return {
        "omep": __version__,
        "ONNX Runtime": onnxruntime.__version__,
        "the compiler": select_compiler(winner).identity(),
    }


def _results(cache: Cache, graph_key: str) -> dict[str, Any] | None:
    """By CPU; ``None`` for a format of a later release."""
    record = cache.read_record("tuning", graph_key) or {"format": _FORMAT, "cpus": {}}
    return dict(record["cpus"]) if record["format"] == _FORMAT else None


def _scope(options: Options) -> str:
    return f"{host_cpu().identity} {options.precision}"


def store_winner(cache: Cache, graph_key: str, options: Options, *, ort_won: bool) -> None:
    winner = {name: getattr(options, name) for name in TUNED_OPTIONS}
    result = {
        "basis": _basis(options),
        "winner": winner | {"kernel_choices": dict(options.kernel_choices)},
        "ort_won": ort_won,
    }
    results = (_results(cache, graph_key) or {}) | {_scope(options): result}
    cache.write_record("tuning", graph_key, {"format": _FORMAT, "cpus": results})


def advise(cache: Cache, graph_key: str, options: Options) -> Advice:
    """The options as tuned. A user who chose a compiler or a placement keeps that choice."""
    if current := _trial.get():
        current.graphs.add(graph_key)
        return Advice(replace(options, kernel_choices=current.kernel_choices))
    defaults = Options()
    if any(getattr(options, name) != getattr(defaults, name) for name in TUNED_OPTIONS):
        return Advice(options)
    results = _results(cache, graph_key)
    if results is None:
        return _stale(options, "a later release of omep wrote it")
    if (result := results.get(_scope(options))) is None:
        return _stale(options, "it is for another CPU or precision") if results else Advice(options)
    choices = tuple(sorted(result["winner"]["kernel_choices"].items()))
    tuned = replace(options, **{**result["winner"], "kernel_choices": choices})
    try:
        changed = [name for name, now in _basis(tuned).items() if result["basis"].get(name) != now]
    except OmepError:
        return _stale(options, "its compiler is gone")
    if changed:
        return _stale(options, f"{changed[0]} has changed")
    if result["ort_won"]:
        return Advice(None)
    return Advice(tuned, f"Tuned by `omep tune`: {describe(tuned)}.")


def _stale(options: Options, why: str) -> Advice:
    return Advice(options, f"A tuning result is ignored: {why}. Run `omep tune` again.")


def describe(options: Options) -> str:
    settings = [("compiler", options.compiler), ("placement", options.placement)]
    return ", ".join(f"{name}={value}" for name, value in (*settings, *options.kernel_choices))
