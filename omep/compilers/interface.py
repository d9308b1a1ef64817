"""What the rest of omep asks of a compiler."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from omep.compilers.manifest import Manifest
from omep.graph.model import Array, Graph, TensorType

#: The packages whose files shape a compiled region.
SOURCES = ("compilers", "graph", "native")

#: The refusal to which placement adds where the rank was lost.
UNKNOWN_RANK = "the rank of an input is unknown"

#: A node that Python runs: its inputs in, and its outputs out.
HostCall = Callable[[Sequence[Array]], Sequence[Array]]


class RegionRun(Protocol):
    """One run of a region, which Python has been handed."""

    @property
    def inputs(self) -> Sequence[Array]: ...

    def run_compiled(self) -> Sequence[Array]:
        """What the region's library makes of the inputs, on this thread."""


#: Python that takes part in every run of a region, and returns its outputs.
RunHandler = Callable[[RegionRun], Sequence[Array]]


@dataclass(frozen=True)
class Survey:
    """A compiler's view of a whole graph. Nodes are named by their positions."""

    #: Why the compiler cannot take a node. It can take any convex set of the others.
    refusals: Mapping[int, str]
    #: Sharper types than the graph's own. Regions are cut out with these.
    types: Mapping[str, TensorType] = field(default_factory=dict)
    #: Microseconds that a node should save over ORT at typical sizes; negative if it loses.
    #: ``None`` if the compiler takes all that it supports, whatever the placement.
    gains: Mapping[int, float] | None = None
    #: How many elements values have at the sizes that the gains assume.
    counts: Mapping[str, int] = field(default_factory=dict)
    #: The gains if dynamic sizes turn out large, so that sparing ORT's dispatch no longer counts.
    large_gains: Mapping[int, float] = field(default_factory=dict)
    #: Values whose nodes' gains count on their never being written to memory.
    unstored: Collection[str] = frozenset()

    def gains_at_sizes(self, nodes: Collection[int]) -> list[float]:
        """Of these nodes together: at typical sizes and, if that is known, at large ones."""
        known = [self.gains or {}, self.large_gains] if self.large_gains else [self.gains or {}]
        return [sum(gains.get(index, 0.0) for index in nodes) for gains in known]


class Compiler(ABC):
    """Making one, and asking its identity, must be cheap: a warm start does both."""

    #: As the ``compiler`` option spells it.
    name: str
    #: Whether libraries hold the weights, so that cache keys must cover every constant.
    embeds_weights: bool

    @abstractmethod
    def identity(self) -> str:
        """All that shapes the code, but the graph and the C toolchain: version, flags and CPU."""

    @abstractmethod
    def survey(self, graph: Graph) -> Survey:
        """Say which nodes can be taken, and why not the rest."""

    @abstractmethod
    def compile(self, region: Graph, folder: Path, timeout: float) -> Manifest:
        """Build the region in the empty folder, or raise ``CompileError``.

        The folder is moved afterwards. Files that the manifest does not name, such as the
        source, are copied to ``dump_dir`` if there is one.
        """

    def choices(self) -> Mapping[str, Sequence[str]]:
        """What ``omep tune`` may set in ``Options.kernel_choices``, each default first."""
        return {}

    def host_call(self, manifest: Manifest, folder: Path) -> RunHandler | None:
        """The Python function that runs the region, if the shim is not to call it directly."""
        return None


@dataclass(frozen=True)
class Functions:
    """Object files. For each name they hold ``NAME_prepare`` and ``NAME_run`` of region_abi.h."""

    objects: Sequence[Path]
    #: By name: as ``Manifest.weights``.
    weights: Mapping[str, tuple[int, ...]]
    #: The tuned kernels in them.
    kernels: Sequence[str]


class KernelCompiler(Compiler):
    """A compiler whose tuned kernels another compiler's code can call."""

    @abstractmethod
    def compile_functions(
        self, graphs: Mapping[str, Graph], folder: Path, timeout: float
    ) -> Functions:
        """Build each graph as the function of its name, or raise ``CompileError``."""
