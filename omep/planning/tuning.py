"""What ``omep tune`` found, kept for later sessions.

A result is a record ``{"format": 1, "cpus": {CPU: {"basis": ..., "winner": ...}}}`` under the
fingerprint of each of the model's graphs. Later releases must go on reading and applying it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from omep._version import __version__
from omep.compilers.select import select_compiler
from omep.errors import OmepError
from omep.graph.fingerprint import fingerprint
from omep.graph.model import DType, Graph
from omep.native.cache import Cache
from omep.native.cpu import host_cpu
from omep.options import Options

_FORMAT = 1
#: All that release 0.1 saw. To it, any other value had no type and was never a constant.
_FIRST_DTYPES = frozenset(map(DType, (1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13)))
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
    notes: tuple[str, ...] = ()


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


def _as_first_seen(graph: Graph) -> Graph:
    """The graph as release 0.1 saw it, which keyed its results by that."""

    def attribute(value: Any) -> Any:
        if isinstance(value, Graph):
            return _as_first_seen(value)
        is_new = isinstance(value, np.ndarray) and DType.of(value) not in _FIRST_DTYPES
        return None if is_new else value

    nodes = tuple(
        replace(node, attributes={name: attribute(v) for name, v in node.attributes.items()})
        for node in graph.nodes
    )
    types = {name: known for name, known in graph.types.items() if known.dtype in _FIRST_DTYPES}
    constants = {name: array for name, array in graph.constants.items() if name in types}
    inputs = (*graph.inputs, *(name for name in graph.constants if name not in types))
    return replace(graph, nodes=nodes, inputs=inputs, types=types, constants=constants)


def _results_for(cache: Cache, graph: Graph, graph_key: str) -> dict[str, Any] | None:
    results = _results(cache, graph_key)
    may_have_moved = any(known.dtype not in _FIRST_DTYPES for known in graph.types.values())
    if results == {} and may_have_moved and cache.has_kind("tuning"):
        return _results(cache, fingerprint(_as_first_seen(graph)).tuning_key)
    return results


def _migrated(options: Options, winner: Mapping[str, Any]) -> Options:
    """The winner's options, less the kernel choices that the compiler no longer offers."""
    tuned = replace(options, **{name: winner[name] for name in TUNED_OPTIONS})
    offered, stored = select_compiler(tuned).choices(), winner["kernel_choices"]
    if stored.get("winograd") == "off" and "winograd" not in offered:
        tuned = replace(tuned, winograd="off")
    kept = (item for item in stored.items() if item[1] in offered.get(item[0], ()))
    return replace(tuned, kernel_choices=tuple(sorted(kept)))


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


def advise(cache: Cache, graph: Graph, graph_key: str, options: Options) -> Advice:
    """The options as tuned. A user who chose a compiler or a placement keeps that choice."""
    if current := _trial.get():
        current.graphs.add(graph_key)
        return Advice(replace(options, kernel_choices=current.kernel_choices))
    defaults = Options()
    if any(getattr(options, name) != getattr(defaults, name) for name in TUNED_OPTIONS):
        return Advice(options)
    results = _results_for(cache, graph, graph_key)
    if results is None:
        return _stale(options, "a later release of omep wrote it")
    if (result := results.get(_scope(options))) is None:
        return _stale(options, "it is for another CPU or precision") if results else Advice(options)
    try:
        tuned = _migrated(options, result["winner"])
        changed = [name for name, now in _basis(tuned).items() if result["basis"].get(name) != now]
    except OmepError:
        return _stale(options, "its compiler is gone")
    if "ONNX Runtime" in changed:
        return _stale(options, "ONNX Runtime has changed")
    hints = [f"Tuning again may gain, for {name} has changed since." for name in changed[:1]]
    if result["ort_won"]:
        return Advice(None, tuple(hints))
    return Advice(tuned, (f"Tuned by `omep tune`: {describe(tuned)}.", *hints))


def _stale(options: Options, why: str) -> Advice:
    return Advice(options, (f"A tuning result is ignored: {why}. Run `omep tune` again.",))


def describe(options: Options) -> str:
    settings = [("compiler", options.compiler), ("placement", options.placement)]
    return ", ".join(f"{name}={value}" for name, value in (*settings, *options.kernel_choices))
