"""From a graph to its loaded regions: survey, partition, compile and remember."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from omep.compilers.interface import Compiler
from omep.compilers.select import select_compiler
from omep.errors import CacheError, CompileError, OmepWarning
from omep.graph.fingerprint import Fingerprint, fingerprint
from omep.graph.links import Links
from omep.graph.model import Graph
from omep.native.cache import Cache, open_cache
from omep.native.toolchain import ToolchainMissingError
from omep.options import Options
from omep.partition.limits import graph_over_limit
from omep.partition.lost_ranks import with_names
from omep.planning import account, tuning
from omep.planning.exclusions import spell_op_types
from omep.planning.jobs import Failure, Job, PlannedRegion, RegionBuilder, compiler_faults
from omep.planning.plan_cache import ENTRY_LOST, PlanStore, StoredPlan
from omep.progress import progress
from omep.report import NodeReport, RegionReport, Report, counted

_FLAGS_UNUSED = (
    "compile_options holds flags for onnx-mlir, but it is the embedded compiler that runs. "
    "Set compiler=onnx-mlir too, or leave compile_options out."
)


@dataclass(frozen=True)
class Plan:
    graph: Graph
    regions: list[PlannedRegion] = field(default_factory=list)
    #: Every node that is in no region, by position, with its reason.
    refusals: dict[int, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    miss_reason: str = ""
    #: The compiler's words, if some nodes are on ORT because it failed.
    failure: str | None = None
    #: If the compile was put off: what ``deferral.unpack_request`` takes.
    request: bytes | None = None

    def report(self) -> Report:
        def node(index: int) -> NodeReport:
            found = self.graph.nodes[index]
            name = found.name or next(iter(found.outputs), "")
            return NodeReport(name, found.op_type, self.refusals.get(index, ""))

        regions = tuple(
            RegionReport(
                region.manifest.compiler,
                tuple(map(node, region.nodes)),
                region.compile_seconds,
                region.cache_hit,
                "" if region.cache_hit else self.miss_reason,
                details=region.manifest.details,
            )
            for region in self.regions
        )
        return Report(regions, tuple(map(node, sorted(self.refusals))), self.notes)


_watcher: ContextVar[Callable[[Plan], None] | None] = ContextVar("watcher", default=None)


def plan_graph(
    graph: Graph,
    options: Options,
    compiler: Compiler | None = None,
    *,
    load: bool = True,
    depth: int = 0,
    defer: bool = False,
) -> Plan:
    """A failed compile warns once, or raises under ``on_error=raise``. A user's mistake raises.

    ``compiler`` overrides the options' choice, as for another CPU, whose code is not to ``load``.
    ``depth`` is how deep the graph lies in bodies of other graphs. With ``defer``, a plan that is
    not in the cache has no regions, but a ``request``.
    """
    try:
        if reason := graph_over_limit(graph, depth):
            plan = _all_on_ort(graph, reason)
        elif graph.nodes:
            plan = _plan(graph, options, compiler, load, depth if defer else None)
        else:
            plan = Plan(graph)
    except (CompileError, CacheError, ToolchainMissingError) as error:
        if options.on_error == "raise":
            raise
        plan = replace(_all_on_ort(graph, f"nothing was compiled: {error}"), failure=str(error))
    if plan.failure is not None:
        left = f"{counted(len(plan.refusals), 'node')} of {len(graph.nodes)}"
        message = f"omep could not compile everything, so ONNX Runtime runs {left}: {plan.failure}"
        warnings.warn(message, OmepWarning, stacklevel=2)
    plan = replace(plan, refusals=with_names(graph, plan.refusals))
    if watcher := _watcher.get():
        watcher(plan)
    return plan


@contextlib.contextmanager
def watching_plans(watcher: Callable[[Plan], None]) -> Iterator[None]:
    """Show each plan that is made in the block, while its graph's constants are still alive."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def _all_on_ort(graph: Graph, reason: str) -> Plan:
    return Plan(graph, refusals=dict.fromkeys(range(len(graph.nodes)), reason))


def _plan(
    graph: Graph, asked: Options, compiler: Compiler | None, load: bool, defer_at: int | None
) -> Plan:
    options = asked
    cache = open_cache(options.cache_dir)
    identity = fingerprint(graph)
    notes = [cache.note]
    if options.exclude_ops:
        options = replace(options, exclude_ops=spell_op_types(options.exclude_ops, graph))
    if compiler is None:
        advice = tuning.advise(cache, graph, identity.tuning_key, options)
        if advice.options is None:
            plan = _all_on_ort(graph, "`omep tune` found ORT fastest for this model on this CPU")
            return replace(plan, notes=advice.notes)
        options = advice.options
        notes += advice.notes
        compiler = select_compiler(options)
        if options.compile_options and compiler.name == "embedded":
            notes.append(_FLAGS_UNUSED)
            warnings.warn(_FLAGS_UNUSED, OmepWarning, stacklevel=1)
    if compiler.embeds_weights:
        identity = fingerprint(graph, with_weights=True)
    planner = _Planner(graph, identity, compiler, cache, options, load)
    if defer_at is None:
        plan = planner.recall() or planner.compile()
    else:
        plan = planner.recall(may_compile=False) or _deferred(graph, asked, defer_at, compiler)
    return replace(plan, notes=tuple(note for note in notes if note))


def _deferred(graph: Graph, options: Options, depth: int, compiler: Compiler) -> Plan:
    from omep.planning.deferral import pack_request

    request = pack_request(graph, options, depth, with_weights=compiler.embeds_weights)
    return replace(_all_on_ort(graph, "its compile was left to the background"), request=request)


class _Planner:
    def __init__(
        self,
        graph: Graph,
        identity: Fingerprint,
        compiler: Compiler,
        cache: Cache,
        options: Options,
        load: bool,
    ) -> None:
        self._graph = graph
        self._links = Links(graph)
        self._compiler = compiler
        self._options = options
        self._store = PlanStore(cache, identity, compiler, options)
        self._builder = RegionBuilder(self._links, graph.types, compiler, cache, options, load=load)

    def recall(self, *, may_compile: bool = True) -> Plan | None:
        stored = self._store.read()
        if stored is None:
            return None
        self._builder.types = {**self._graph.types, **stored.types}
        jobs = [Job(nodes, self._options.compile_timeout, key) for nodes, key in stored.regions]
        if not (may_compile or self._builder.has_all(jobs)):
            return None
        regions = [r for r in self._builder.build(jobs) if isinstance(r, PlannedRegion)]
        if len(regions) < len(jobs):
            return None
        return Plan(self._graph, regions, dict(stored.refusals), (), ENTRY_LOST, stored.failure)

    def compile(self) -> Plan:
        # A warm start need not wait for these imports.
        from omep.partition.placement import partition
        from omep.planning.bisection import recover

        graph, builder = self._graph, self._builder
        with (
            progress(f"reading {counted(len(graph.nodes), 'node')}"),
            compiler_faults(self._compiler),
        ):
            survey = self._compiler.survey(graph)
        builder.types = {**graph.types, **survey.types}
        first = partition(self._links, survey, self._options)
        account.announce_compile(sum(map(len, first.regions)))
        results = builder.build(
            [Job(nodes, self._options.compile_timeout) for nodes in first.regions]
        )
        regions = [result for result in results if isinstance(result, PlannedRegion)]
        refusals, failure = first.refusals, None
        if len(regions) < len(results):
            regions, refusals = recover(builder, survey, first, results)
            if refusals != first.refusals:
                failure = next(result.words for result in results if isinstance(result, Failure))
        plan = Plan(graph, regions, refusals, (), self._store.miss_reason(), failure)
        if not builder.disturbed:
            sharper = {n: known for n, known in survey.types.items() if known != graph.types.get(n)}
            keys = [(region.nodes, region.key) for region in regions]
            with contextlib.suppress(CacheError):
                self._store.write(StoredPlan(keys, refusals, sharper, failure))
        return plan
