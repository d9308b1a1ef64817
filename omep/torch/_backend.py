"""The ``torch.compile`` backend: dynamo's graph, through AOT autograd, to compiled graphs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.schemas import OutputType
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext

from omep.torch._decompositions import decomposition_table
from omep.torch._graph import CompiledGraph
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
    return compile_traceable(module, inputs, settings, weights)


def compile_traceable(
    module: torch.nn.Module, inputs: Sequence[Any], settings: Settings, weights: Collection[int]
) -> Callable[..., Any]:
    """Compile a module of flat inputs and outputs. ``weights`` are positions among the inputs."""
    tensors = tensors_in(inputs)
    training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    plain_inputs = not training and not torch._C._is_any_autocast_enabled()
    self_sufficient: list[CompiledGraph] = []

    def compile_inference(graph: fx.GraphModule, graph_inputs: Sequence[Any]) -> CompiledGraph:
        facts = TracingContext.get().fw_metadata
        same_inputs = len(graph_inputs) == len(inputs)
        frozen = [
            position
            for position in (weights if settings.freeze and same_inputs else ())
            if position not in facts.mutated_inp_runtime_indices
        ]
        compiled = CompiledGraph(graph, "inference", settings, frozen)
        if plain_inputs and same_inputs and _needs_no_epilogue(facts, graph, tensors):
            self_sufficient.append(compiled)
        return compiled

    compiled: Callable[..., Any] = aot_autograd(
        inference_compiler=compile_inference,
        fw_compiler=lambda graph, _: CompiledGraph(graph, "forward", settings),
        bw_compiler=lambda graph, _: CompiledGraph(graph, "backward", settings),
        partition_fn=min_cut_rematerialization_partition,
        decompositions=decomposition_table(training, settings.export.fused_attention),
    )(module, inputs)
    if not self_sufficient:
        return compiled
    # AOT autograd's wrappers would have nothing to do, at twice the cost of a small graph.
    (graph,) = self_sufficient
    return lambda *args: graph(list(args))


def _needs_no_epilogue(facts: Any, graph: fx.GraphModule, tensors: Sequence[Tensor]) -> bool:
    """Whether the graph's results are the function's, and running it is all that happens."""
    plain = (Tensor, torch.nn.Parameter, torch._subclasses.FakeTensor)
    return (
        all(type(tensor) in plain for tensor in tensors)
        and not any(info.mutates_data or info.mutates_metadata for info in facts.input_info)
        and all(info.output_type is OutputType.non_alias for info in facts.output_info)
        and len(graph.graph.output_node().args[0]) == len(facts.output_info)
        and not (facts.tokens or facts.dynamic_outputs or facts.is_rng_op_functionalized)
        and facts.grad_enabled_mutation is None
        and not any(
            node.meta.get("val") is None for node in graph.graph.find_nodes(op="placeholder")
        )
    )
