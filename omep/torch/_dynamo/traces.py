"""AOT graphs on disk, keyed by dynamo's graph, so that a second process need not trace either.

Only for inference at fixed sizes, where tracing adds no guard, and for graphs of torch's own
functions, whose meaning its version pins.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch._guards import TracingContext
from torch.fx._graph_pickler import GraphPickler

from omep.errors import CacheError
from omep.native.cache import digest, open_cache
from omep.torch._export.store import exporter_identity
from omep.torch._settings import Settings

_KIND, _FILE = "torch-trace", "graph.pickle"
_PLAIN_VALUES = (
    *(type(None), type(...), bool, int, float, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_KNOWN_MODULES = ("torch", "torch.functional", "torch.nn.functional", "_operator", "math")


class _Opaque(Exception):
    """The graph holds something that its text would not identify."""


def trace_key(module: fx.GraphModule, inputs: Sequence[Any], settings: Settings) -> str | None:
    """``None`` if the trace must not be stored."""
    try:
        positions = {node: f"%{position}" for position, node in enumerate(module.graph.nodes)}
        nodes = [_describe_node(node, positions) for node in module.graph.nodes]
        tensors = list(map(_describe_input, inputs))
    except _Opaque:
        return None
    switches = (
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.mkldnn.enabled,
        # These two choose the CPU's attention as well.
        torch.backends.cuda.flash_sdp_enabled(),
        torch.backends.cuda.math_sdp_enabled(),
    )
    return digest(exporter_identity(), repr((settings.export, switches, tensors)), *nodes)


def load_trace(key: str, folder: Path | None) -> fx.GraphModule | None:
    def gone(new: Path) -> None:
        raise FileNotFoundError

    cache = open_cache(folder)
    if not cache.has(_KIND, key):
        return None
    # The cache checks the entry's owner and checksum, as it does for compiled code.
    with contextlib.suppress(Exception), cache.entry(_KIND, key, gone) as entry:
        return GraphPickler.loads(
            (entry.folder / _FILE).read_bytes(), TracingContext.get().fake_mode
        )
    return None


def save_trace(key: str, folder: Path | None, module: fx.GraphModule) -> None:
    if module.graph.find_nodes(op="call_module"):
        return
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        if node.meta.get("unbacked_bindings"):
            return
        node.meta = {"val": node.meta.get("val")}
    try:
        content = GraphPickler.dumps(fx.GraphModule(module, graph))
    except Exception:
        return  # The next process traces again.

    def write(new: Path) -> None:
        (new / _FILE).write_bytes(content)

    with contextlib.suppress(CacheError), open_cache(folder).entry(_KIND, key, write):
        pass


def _describe_input(value: Any) -> Any:
    if type(value) not in (Tensor, torch.nn.Parameter) or value.layout != torch.strided:
        raise _Opaque
    facts = value.dtype, value.device, value.requires_grad, value.is_neg(), value.is_conj()
    return (*facts, value.shape, value.stride(), value.storage_offset())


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
