"""Programs on disk, keyed by dynamo's graph, so that a second process skips AOT autograd too.

Only for inference, and for graphs of torch's own functions, whose meaning its version pins.
Tracing may assume things of dynamic sizes: those guards are stored, and are installed on a hit.
"""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch._guards import TracingContext

from omep.errors import CacheError
from omep.hashing import digest
from omep.native.cache import open_cache
from omep.torch._export.program import GraphProgram
from omep.torch._export.store import exporter_identity
from omep.torch._settings import Settings
from omep.torch._values import expression, formula_text

_KIND, _GUARDS, _TRACE = "torch-trace", "guards.txt", "trace.pickle"
#: How many traces one graph may have, each for other sizes.
_MOST_VARIANTS = 4
_PLAIN_VALUES = (
    *(type(None), type(...), bool, int, float, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_KNOWN_MODULES = (
    *("torch", "torch.functional", "torch.nn.functional", "torch.amp.autocast_mode"),
    *("_operator", "math"),
)


@dataclass(frozen=True)
class Trace:
    program: GraphProgram
    #: The position of each result that has dynamic axes, and those axes.
    dynamic_axes: list[tuple[int, set[int]]]


class _Opaque(Exception):
    """The graph holds something that its text would not identify."""


class TraceCache:
    """The stored traces of one dynamo graph."""

    def __init__(self, key: str, sizes: list[torch.SymInt], folder: Path | None) -> None:
        self._keys = [digest(key, variant) for variant in range(_MOST_VARIANTS)]
        self._sizes = sizes
        self._cache = open_cache(folder)
        self._shapes = TracingContext.get().fake_mode.shape_env
        self._dynamos_guards = len(self._shapes.guards)

    @classmethod
    def of(cls, module: fx.GraphModule, settings: Settings) -> TraceCache | None:
        """``None`` if the graph's trace must not be stored."""
        positions = {node: f"%{position}" for position, node in enumerate(module.graph.nodes)}
        traced = [n.meta.get("example_value") for n in module.graph.find_nodes(op="placeholder")]
        try:
            nodes = [_describe_node(node, positions) for node in module.graph.nodes]
            values = list(map(_describe_input, traced))
        except _Opaque:
            return None
        switches = (
            torch.get_default_dtype(),
            torch.get_autocast_dtype("cpu"),
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.mkldnn.enabled,
            # These two choose the CPU's attention as well.
            torch.backends.cuda.flash_sdp_enabled(),
            torch.backends.cuda.math_sdp_enabled(),
        )
        key = digest(exporter_identity(), settings.export, switches, values, nodes)
        sizes = [value for value in traced if isinstance(value, torch.SymInt)]
        return cls(key, sizes, settings.options.cache_dir)

    def load(self) -> Trace | None:
        def gone(new: Path) -> None:
            raise FileNotFoundError

        hints = [size.node.hint for size in self._sizes]
        holds = self._shapes.evaluate_guards_expression
        for key in self._keys:
            if not self._cache.has(_KIND, key):
                continue
            # The cache checks the entry's owner and checksum, as it does for compiled code.
            with contextlib.suppress(OSError), self._cache.entry(_KIND, key, gone) as entry:
                guards = (entry.folder / _GUARDS).read_text("utf-8")
                # On numbers this only tests the guards. On symbols it installs them.
                if holds(guards, hints) and holds(guards, self._sizes):
                    trace: Trace = pickle.loads((entry.folder / _TRACE).read_bytes())
                    return trace
        return None

    def save(self, trace: Trace) -> None:
        free = [key for key in self._keys if not self._cache.has(_KIND, key)]
        try:
            guards, content = self._guards(), io.BytesIO()
            _Pickler(content).dump(trace)
        except Exception:
            return  # The next process traces again.

        def write(new: Path) -> None:
            (new / _GUARDS).write_text(guards, "utf-8")
            (new / _TRACE).write_bytes(content.getvalue())

        with (
            contextlib.suppress(CacheError),
            self._cache.entry(_KIND, (free or self._keys)[0], write),
        ):
            pass

    def _guards(self) -> str:
        """All that is now assumed of the graph's sizes, as a Python expression."""
        guards = self._shapes.get_pruned_guards(self._sizes)
        kept = set(map(id, guards))
        if not kept.issuperset(map(id, self._shapes.guards[self._dynamos_guards :])):
            raise _Opaque  # Tracing assumed something of a value that is not among the sizes.
        return self._shapes.produce_guards_expression(self._sizes, guards=guards) or "True"


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch._ops.OpOverload):
            return _operator_named, (str(obj),)
        return NotImplemented


def _operator_named(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)


def _describe_input(value: Any) -> Any:
    if isinstance(value, torch.SymInt) and value.node.hint is not None:
        return formula_text(expression(value))
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        raise _Opaque
    facts = value.dtype, value.device, value.requires_grad, value.is_neg(), value.is_conj()
    sizes = (*value.shape, *value.stride(), value.storage_offset())
    return (*facts, *(formula_text(expression(size)) for size in sizes))


def _describe_node(node: fx.Node, positions: dict[fx.Node, str]) -> str:
    def describe(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return [positions[value]]
        if type(value) not in _PLAIN_VALUES:
            raise _Opaque
        return value

    if node.op in ("get_attr", "call_module"):
        raise _Opaque
    target = node.target if node.op == "call_method" else ""
    if node.op == "call_function":
        home = getattr(node.target, "__module__", None) or ""
        if home not in _KNOWN_MODULES and not home.startswith(("torch._C", "torch._ops.aten")):
            raise _Opaque
        target = f"{home}.{node.target.__name__}"
    return f"{node.op} {target} {fx.node.map_aggregate((node.args, node.kwargs), describe)!r}"
