"""The first level of the cache: from a graph straight to its regions, with no survey."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import omep.partition
from omep._version import __version__
from omep.compilers.interface import Compiler
from omep.graph.fingerprint import Fingerprint
from omep.graph.model import DType, TensorType
from omep.hashing import digest
from omep.native.cache import Cache
from omep.native.cpu import host_cpu
from omep.options import Options


@dataclass(frozen=True)
class StoredPlan:
    #: Each region's nodes and cache key.
    regions: Sequence[tuple[tuple[int, ...], str]]
    refusals: Mapping[int, str]
    #: Those of the survey's types that differ from the graph's.
    types: Mapping[str, TensorType]
    #: The compiler's words, if a region failed on the way to this plan.
    failure: str | None


@functools.cache
def _planner_identity() -> str:
    sources = sorted(Path(omep.partition.__file__).parent.glob("*.py"))
    return digest(__version__, *(path.read_bytes() for path in sources))


class PlanStore:
    def __init__(
        self, cache: Cache, graph: Fingerprint, compiler: Compiler, options: Options
    ) -> None:
        self._cache = cache
        self._graph = graph
        self._options = options
        constants = "weights or constants" if compiler.embeds_weights else "small constants"
        #: All that a plan depends on. An earlier fact explains a change in a later one.
        self._facts = {
            "the CPU": host_cpu().identity,
            "omep's version": _planner_identity(),
            "the compiler": compiler.name,
            "the option precision": options.precision,
            "the option compile_options": options.compile_options,
            "the tuned kernel choices": repr(options.kernel_choices),
            "the compiler's version or flags": compiler.identity(),
            "the option placement": options.placement,
            "the option exclude_ops": ",".join(sorted(options.exclude_ops)),
            "the model's attributes or opset": graph.attributes,
            "the model's shapes or types": graph.types,
            f"the model's {constants}": graph.constants,
        }
        self._key = digest(graph.wiring, self._facts)

    def read(self) -> StoredPlan | None:
        record = self._cache.read_record("plan", self._key)
        if record is None:
            return None
        if record["failure"] is not None:
            more_time = self._options.compile_timeout > record["timeout"]
            if more_time or self._options.on_error == "raise" or self._options.dump_dir:
                return None
        types = {
            self._graph.names[number]: TensorType(
                DType(dtype),
                None if shape is None else tuple(shape),
                None if elements is None else tuple(elements),
            )
            for number, dtype, shape, elements in record["types"]
        }
        regions = [(tuple(nodes), key) for nodes, key in record["regions"]]
        refusals = {index: reason for reason, nodes in record["refusals"] for index in nodes}
        return StoredPlan(regions, dict(sorted(refusals.items())), types, record["failure"])

    def write(self, plan: StoredPlan) -> None:
        by_reason: dict[str, list[int]] = {}
        for index, reason in plan.refusals.items():
            by_reason.setdefault(reason, []).append(index)
        types = [
            (number, int(known.dtype), known.shape, known.elements)
            for number, name in enumerate(self._graph.names)
            if (known := plan.types.get(name))
        ]
        record = {
            "regions": plan.regions,
            "refusals": list(by_reason.items()),
            "types": types,
            "failure": plan.failure,
            "timeout": self._options.compile_timeout,
        }
        self._cache.write_record("plan", self._key, record)
        self._cache.write_record("history", self._graph.wiring, self._facts)

    def miss_reason(self) -> str:
        """What differs from the last time that a graph of these operators was planned."""
        last = self._cache.read_record("history", self._graph.wiring)
        if last is None:
            return "this graph has not been compiled here before"
        changed = [name for name, value in self._facts.items() if last.get(name) != value]
        if not changed:
            return "its entry was removed or damaged"
        ours = [name for name in changed if not name.startswith("the model's")]
        causes = [*ours[:1], *(name for name in changed if name not in ours)]
        return f"{' and '.join(causes[:1] if 'the compiler' in ours else causes)} changed"
