"""One AOT graph, compiled: its segments, and the Python that calls them and torch in turn."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from torch import fx

from omep.torch import config
from omep.torch._export.partition import Partition
from omep.torch._export.store import ExportedGraph, graph_key, load_or_export, operator_name
from omep.torch._export.support import is_computation
from omep.torch._metrics import GraphFacts, count_call, watchers
from omep.torch._runtime.runner import SegmentRunner
from omep.torch._settings import Settings


class CompiledGraph:
    def __init__(
        self, module: fx.GraphModule, kind: str, settings: Settings, weights: Collection[int] = ()
    ) -> None:
        """``weights`` are the positions of the inputs that ``freeze`` applies to."""
        start = time.perf_counter()
        # AOT autograd then passes one list, which the call empties so that saved tensors die early.
        self._boxed_call = True
        graph, folder = module.graph, settings.options.cache_dir
        key = graph_key(graph, settings.export)
        exported, source = load_or_export(key, folder, lambda: _export(graph, settings))
        nodes = list(graph.nodes)
        refusals = {nodes[position]: reason for position, reason in exported.refusals.items()}
        fallbacks = Counter(
            (operator_name(node), reason)
            for node, reason in refusals.items()
            if is_computation(node)
        )
        self._facts = GraphFacts(key, kind, source, folder, len(exported.models), fallbacks)
        self._missed = source == "export"
        _publish(exported, f"{kind}_{key[:12]}", settings)

        placeholders = graph.find_nodes(op="placeholder")
        frozen = {placeholders[position] for position in weights if settings.freeze}
        partition = Partition(graph, refusals)
        driver = partition.driver(
            [
                SegmentRunner(segment, model, settings, self._facts, frozen).as_function()
                for segment, model in zip(partition.segments, exported.models, strict=True)
            ]
        )
        driver.set_codegen(fx.graph._BoxedCodeGen())
        self._run = fx.GraphModule(module, driver).forward
        self._facts.compile_seconds = time.perf_counter() - start

    def __call__(self, args: list[Any]) -> Any:
        if not (watchers or config.enable_explain or self._missed):
            return self._run(args)
        hit, self._missed = not self._missed, False
        # A first call makes the sessions, and that counts as compiling.
        start = time.perf_counter() - self._facts.compile_seconds
        results = self._run(args)
        count_call(self._facts, time.perf_counter() - self._facts.compile_seconds - start, hit)
        return results

    def unboxed(self) -> Callable[..., Any]:
        """The same function, with its inputs as separate arguments."""
        run = self._run

        def call(*args: Any) -> Any:
            watched = watchers or config.enable_explain or self._missed
            return self(list(args)) if watched else run(list(args))

        return call


def _export(graph: fx.Graph, settings: Settings) -> ExportedGraph:
    # Seconds of imports, which a cache hit saves.
    from omep.torch._export.exporter import export_graph

    return export_graph(graph, settings.export)


def _publish(exported: ExportedGraph, name: str, settings: Settings) -> None:
    folder = settings.options.dump_dir
    for index, model in enumerate(exported.models):
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{name}_{index}.onnx").write_bytes(model.content)
        if settings.on_model:
            settings.on_model(f"{name}_{index}", model.content, model.rewrites)
