"""The first level of the cache: from a graph straight to its regions, with no survey."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from omep.compilers.interface import Compiler
from omep.errors import CacheError
from omep.graph.fingerprint import Fingerprint
from omep.graph.model import DType, TensorType
from omep.hashing import digest, source_digest
from omep.native.cache import Cache
from omep.native.cpu import host_cpu
from omep.native.toolchain import ToolchainMissingError, toolchain_identity
from omep.options import Options

_HISTORY = 8
ENTRY_LOST = "its entry was removed or damaged"
_IDENTITY = "the compiler's version or flags"
#: A change in one of these explains a change in the compiler's identity.
_PARTS_OF_IDENTITY = (
    "the CPU",
    "omep's version",
    "the option precision",
    "the option padding",
    "the option winograd",
    "the option compile_options",
    "the tuned kernel choices",
)


@dataclass(frozen=True)
class StoredPlan:
    #: Each region's nodes and cache key.
    regions: Sequence[tuple[tuple[int, ...], str]]
    refusals: Mapping[int, str]
    #: Those of the survey's types that differ from the graph's.
    types: Mapping[str, TensorType]
    #: The compiler's words, if a region failed on the way to this plan.
    failure: str | None


def build_identity(cache: Cache, compiler: Compiler) -> str:
    """All that shapes a region's library but its graph.

    Where the C toolchain has been removed, as from a slim image, the cache's last one counts.
    """
    remembered = cache.read_record("toolchain", "last")
    try:
        toolchain = toolchain_identity()
    except ToolchainMissingError:
        toolchain = remembered
    if toolchain != remembered:
        with contextlib.suppress(CacheError):
            cache.write_record("toolchain", "last", toolchain)
    return digest(compiler.identity(), toolchain)


class PlanStore:
    def __init__(
        self, cache: Cache, graph: Fingerprint, compiler: Compiler, options: Options
    ) -> None:
        self._cache = cache
        self._graph = graph
        self._options = options
        constants = "weights or constants" if compiler.embeds_weights else "small constants"
        causes = (
            host_cpu().identity,
            source_digest(),
            options.precision,
            options.padding,
            options.winograd,
            options.compile_options,
            repr(options.kernel_choices),
        )
        #: All that a plan depends on.
        self._facts = {
            "the compiler": compiler.name,
            **dict(zip(_PARTS_OF_IDENTITY, causes, strict=True)),
            _IDENTITY: build_identity(cache, compiler),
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
        others = [facts for facts in self._history() if facts != self._facts]
        self._cache.write_record("history", self._graph.wiring, [self._facts, *others][:_HISTORY])

    def _history(self) -> list[dict[str, Any]]:
        """The facts of earlier plans for a graph of these operators, newest first."""
        record = self._cache.read_record("history", self._graph.wiring)
        return record if isinstance(record, list) else []

    def miss_reason(self) -> str:
        """What differs from the earlier plan that is most like this one."""
        differences = [
            [name for name, value in self._facts.items() if earlier.get(name) != value]
            for earlier in self._history()
        ]
        if not differences:
            return "this graph has not been compiled here before"
        changed = min(differences, key=len)
        if "the compiler" in changed:
            return "the compiler changed"
        if any(name in _PARTS_OF_IDENTITY for name in changed):
            changed = [name for name in changed if name != _IDENTITY]
        if not changed:
            return ENTRY_LOST
        return f"{' and '.join(filter(None, [', '.join(changed[:-1]), changed[-1]]))} changed"
