"""The ``torch.compile`` backend: dynamo's graph, through AOT autograd, to compiled graphs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.schemas import OutputType
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext

from omep.torch._dynamo.decompositions import decomposition_table
from omep.torch._dynamo.traces import load_trace, save_trace, trace_key
from omep.torch._runtime.graph import CompiledGraph
from omep.torch._settings import Settings, parse_settings
from omep.torch._values import tensors_in

UPSTREAM_NAME = "onnxmlir"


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
    registry = torch._dynamo.backends.registry
    registry._lazy_import()
    owner = registry._COMPILER_FNS.get(UPSTREAM_NAME)
    if owner is None:
        registry.register_backend(onnxmlir_backend, name=UPSTREAM_NAME)
    elif owner is not onnxmlir_backend:
        raise RuntimeError(
            f"The backend name {UPSTREAM_NAME!r} belongs to {owner.__module__}. Use backend='omep'."
        )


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
    folder = settings.options.cache_dir
    key = trace_key(module, inputs, settings) if _is_plain_inference(inputs) else None
    if key and (traced := load_trace(key, folder)):
        return CompiledGraph(traced, "inference", settings, weights).unboxed()
    keep = functools.partial(save_trace, key, folder) if key else None
    return compile_traceable(module, inputs, settings, weights, keep)


def compile_traceable(
    module: torch.nn.Module,
    inputs: Sequence[Any],
    settings: Settings,
    weights: Collection[int],
    keep: Callable[[fx.GraphModule], None] | None = None,
) -> Callable[..., Any]:
    """Compile a module of flat inputs and outputs.

    ``weights`` are positions among the inputs. ``keep`` is shown the AOT graph, if running that
    is all there is to a call.
    """
    plain = _is_plain_inference(inputs)
    self_sufficient: list[CompiledGraph] = []

    def compile_inference(graph: fx.GraphModule, graph_inputs: Sequence[Any]) -> CompiledGraph:
        facts = TracingContext.get().fw_metadata
        same_inputs = len(graph_inputs) == len(inputs)
        unchanged = set(weights if same_inputs else ()) - set(facts.mutated_inp_runtime_indices)
        compiled = CompiledGraph(graph, "inference", settings, unchanged)
        if plain and same_inputs and _needs_no_wrapper(facts, graph):
            self_sufficient.append(compiled)
            if keep:
                keep(graph)
        return compiled

    compiled: Callable[..., Any] = aot_autograd(
        inference_compiler=compile_inference,
        fw_compiler=lambda graph, _: CompiledGraph(graph, "forward", settings),
        bw_compiler=lambda graph, _: CompiledGraph(graph, "backward", settings),
        partition_fn=min_cut_rematerialization_partition,
        decompositions=decomposition_table(_is_training(inputs), settings.export.fused_attention),
    )(module, inputs)
    # AOT autograd's wrappers would have nothing to do, at twice the cost of a small graph.
    return self_sufficient[0].unboxed() if self_sufficient else compiled


def _is_training(inputs: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(inputs))


def _is_plain_inference(inputs: Sequence[Any]) -> bool:
    """Whether no gradient, autocast or tensor subclass stands between a call and its graph."""
    kinds = (Tensor, torch.nn.Parameter, torch._subclasses.FakeTensor, torch.SymInt, int)
    if _is_training(inputs) or torch._C._is_any_autocast_enabled():
        return False
    return all(type(value) in kinds for value in inputs)


def _needs_no_wrapper(facts: Any, graph: fx.GraphModule) -> bool:
    """Whether the graph's results are the function's, and running it is all that happens."""
    return (
        not any(info.mutates_data or info.mutates_metadata for info in facts.input_info)
        and all(info.output_type is OutputType.non_alias for info in facts.output_info)
        and len(graph.graph.output_node().args[0]) == len(facts.output_info)
        and not (facts.tokens or facts.dynamic_outputs or facts.is_rng_op_functionalized)
        and facts.grad_enabled_mutation is None
    )
