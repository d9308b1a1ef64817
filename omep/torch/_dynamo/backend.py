"""The ``torch.compile`` backend: dynamo's graph, from the cache or through AOT autograd."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends import registry
from torch._dynamo.utils import get_compilation_metrics
from torch._guards import CompileContext
from torch.autograd import forward_ad

from omep.hashing import digest
from omep.torch._dynamo.aot import Compiled, compile_traceable, from_trace, is_plain_inference
from omep.torch._dynamo.traces import TraceCache
from omep.torch._metrics import GraphFacts, count_call
from omep.torch._settings import Settings, parse_settings

UPSTREAM_NAME = "onnxmlir"
FORWARD_MODE = "forward-mode differentiation is on"


def onnxmlir_backend(
    graph_module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What ``backend="omep"`` names. ``mode`` picks among inductor's settings, and is ignored."""
    return compile_dynamo_graph(graph_module, example_inputs, parse_settings(options))


def register_onnxmlir_backend() -> None:
    """Make ``backend="onnxmlir"`` mean omep, unless another package has loaded that name."""
    registry._lazy_import()
    owner = registry._COMPILER_FNS.get(UPSTREAM_NAME)
    if owner is None:
        registry.register_backend(onnxmlir_backend, name=UPSTREAM_NAME)
    elif owner is not onnxmlir_backend:
        raise RuntimeError(
            f"The backend name {UPSTREAM_NAME!r} belongs to {owner.__module__}. Use backend='omep'."
        )


def register_upstream_name_if_free() -> None:
    """Take ``backend="onnxmlir"`` unless another package has it, loaded or only installed."""
    if UPSTREAM_NAME not in torch.compiler.list_backends(exclude_tags=()):
        register_onnxmlir_backend()


def compile_dynamo_graph(
    module: fx.GraphModule, inputs: Sequence[Any], settings: Settings
) -> Callable[..., Any]:
    placeholders = module.graph.find_nodes(op="placeholder")
    weights = [
        position
        for position, (node, value) in enumerate(zip(placeholders, inputs, strict=False))
        if isinstance(value, torch.nn.Parameter)
        or node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    ]
    cache = TraceCache.of(module, settings) if is_plain_inference(inputs) else None
    if cache and (trace := cache.load()):
        compiled = from_trace(trace, settings, weights)
    else:
        compiled = compile_traceable(module, inputs, settings, weights)
        if cache and compiled.trace:
            cache.save(compiled.trace)
    return _entry_point(module, compiled, settings)


def _entry_point(
    module: fx.GraphModule, compiled: Compiled, settings: Settings
) -> Callable[..., Any]:
    """What dynamo calls. It does not guard on tangents, so each call looks for itself."""
    run, compile_id, first_call = compiled.run, CompileContext.current_compile_id(), True
    count_compile_time = compiled.count_compile_time
    in_torch = GraphFacts(
        digest(FORWARD_MODE),
        "eager",
        "none",
        settings.options.cache_dir,
        fallbacks=Counter([("a whole graph", FORWARD_MODE)]),
    )

    def call(*args: Any) -> Any:
        nonlocal first_call
        if first_call:
            first_call = False
            count_compile_time(_frame_seconds(compile_id))
        if forward_ad._current_level < 0:
            return run(*args)
        start = time.perf_counter()
        results = module(*args)
        count_call(in_torch, time.perf_counter() - start, hit=False)
        return results

    return call


def _frame_seconds(compile_id: Any) -> float:
    """How long dynamo took over a frame: its traces, the backend, and its guards."""
    records = [r for r in get_compilation_metrics() if str(r.compile_id) == str(compile_id)]
    return (records[-1].entire_frame_compile_time_s or 0.0) if records else 0.0
