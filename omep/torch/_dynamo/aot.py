"""Takes a module through AOT autograd, and compiles the graphs that come out."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.runtime_wrappers import mark_dynamo_propagated_dynamic_indices
from torch._functorch._aot_autograd.schemas import OutputType
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext

from omep.torch._dynamo.decompositions import decomposition_table
from omep.torch._dynamo.traces import Trace
from omep.torch._export.program import GraphProgram, make_program
from omep.torch._metrics import GraphFacts
from omep.torch._runtime.graph import CompiledGraph
from omep.torch._settings import Settings
from omep.torch._values import tensors_in


@dataclass(frozen=True)
class Compiled:
    run: Callable[..., Any]
    #: Of the graphs that were made with it. A backward graph may come later.
    facts: list[GraphFacts]
    #: What could stand in for AOT autograd in another process, if anything.
    trace: Trace | None = None

    def count_compile_time(self, seconds: float) -> None:
        """Add what the graphs have not counted of the whole time, such as tracing, to the first."""
        if self.facts:
            counted = sum(facts.compile_seconds for facts in self.facts)
            self.facts[0].compile_seconds += max(seconds - counted, 0.0)


def compile_traceable(
    module: torch.nn.Module, inputs: Sequence[Any], settings: Settings, weights: Collection[int]
) -> Compiled:
    """Compile a module of flat inputs and outputs. ``weights`` are positions among the inputs."""
    plain, count = is_plain_inference(inputs), len(inputs)
    made: list[GraphFacts] = []
    self_sufficient: list[tuple[CompiledGraph, Trace]] = []

    def build(
        graph: fx.GraphModule, kind: str, frozen: Collection[int] = ()
    ) -> tuple[CompiledGraph, GraphProgram]:
        start = time.perf_counter()
        program, source = make_program(graph, settings)
        compiled = CompiledGraph(program, source, kind, settings, frozen)
        compiled.facts.compile_seconds = time.perf_counter() - start
        made.append(compiled.facts)
        return compiled, program

    def compile_inference(graph: fx.GraphModule, graph_inputs: Sequence[Any]) -> CompiledGraph:
        facts = TracingContext.get().fw_metadata
        same_inputs = len(graph_inputs) == count
        unchanged = set(weights if same_inputs else ()) - set(facts.mutated_inp_runtime_indices)
        compiled, program = build(graph, "inference", unchanged)
        if plain and same_inputs and _needs_no_wrapper(facts, graph):
            outputs = enumerate(facts.output_info)
            dynamic = [(index, info.dynamic_dims) for index, info in outputs if info.dynamic_dims]
            self_sufficient.append((compiled, Trace(program, dynamic)))
        return compiled

    run: Callable[..., Any] = aot_autograd(
        inference_compiler=compile_inference,
        fw_compiler=lambda graph, _: build(graph, "forward")[0],
        bw_compiler=lambda graph, _: build(graph, "backward")[0],
        partition_fn=min_cut_rematerialization_partition,
        decompositions=decomposition_table(_is_training(inputs), settings.export.fused_attention),
    )(module, inputs)
    if not self_sufficient:
        return Compiled(run, list(made))
    # AOT autograd's wrappers would have nothing to do, at twice the cost of a small graph.
    compiled, trace = self_sufficient[0]
    return Compiled(_unwrapped(compiled, trace), made, trace)


def from_trace(trace: Trace, settings: Settings, weights: Collection[int]) -> Compiled:
    compiled = CompiledGraph(trace.program, "disk", "inference", settings, weights)
    return Compiled(_unwrapped(compiled, trace), [compiled.facts])


def is_plain_inference(inputs: Sequence[Any]) -> bool:
    """Whether no gradient, autocast or tensor subclass stands between a call and its graph."""
    kinds = (Tensor, torch.nn.Parameter, torch._subclasses.FakeTensor, torch.SymInt, int)
    if _is_training(inputs) or torch._C._is_any_autocast_enabled():
        return False
    return all(type(value) in kinds for value in inputs)


def _unwrapped(compiled: CompiledGraph, trace: Trace) -> Callable[..., Any]:
    dynamic_axes = trace.dynamic_axes

    def call(*args: Any) -> Any:
        results = compiled(list(args))
        # A later graph that reads a result is then dynamic from its first compile.
        for index, axes in dynamic_axes:
            mark_dynamo_propagated_dynamic_indices(results[index], axes)
        return results

    return call


def _is_training(inputs: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(inputs))


def _needs_no_wrapper(facts: Any, graph: fx.GraphModule) -> bool:
    """Whether the graph's results are the function's, and running it is all that happens."""
    fresh = (OutputType.non_alias, OutputType.unsafe_view_alias)
    return (
        not any(info.mutates_data or info.mutates_metadata for info in facts.input_info)
        and all(info.output_type in fresh for info in facts.output_info)
        and len(graph.graph.output_node().args[0]) == len(facts.output_info)
        and not (facts.tokens or facts.is_rng_op_functionalized)
        and facts.grad_enabled_mutation is None
    )
