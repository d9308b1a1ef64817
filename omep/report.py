"""What a session compiled, and why the rest stayed on ONNX Runtime."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

_PADDING_NOTES: Mapping[Any, str] = {
    "skipped": "Padded tokens are skipped, for no output depends on them.",
    "zeroed": "Padded tokens are skipped, and their rows of the outputs are zeros.",
    "shown": "Padded tokens are computed, for an output has their rows. If nothing reads those, "
    "padding=skip is faster on padded batches, and writes zeros there.",
}


@dataclass(frozen=True)
class NodeReport:
    name: str
    op_type: str
    #: Why the node runs on ONNX Runtime; empty for a compiled node.
    reason: str = ""


@dataclass(frozen=True)
class RegionReport:
    #: The compiler that really built the region.
    compiler: str
    nodes: tuple[NodeReport, ...]
    compile_seconds: float
    cache_hit: bool
    #: On a cache miss, what changed since the model was last compiled.
    miss_reason: str = ""
    #: The fused node's name in ONNX Runtime's profile.
    name: str = ""
    details: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Report:
    """Data, which prints as a table."""

    regions: tuple[RegionReport, ...] = ()
    left_on_ort: tuple[NodeReport, ...] = ()
    notes: tuple[str, ...] = ()
    #: With ``startup=background``, "compiling" until the session changes over, or else "failed".
    state: str = "ready"

    @property
    def compiled_nodes(self) -> int:
        return sum(len(region.nodes) for region in self.regions)

    @property
    def compile_seconds(self) -> float:
        return sum(region.compile_seconds for region in self.regions)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def summary(self) -> str:
        total = self.compiled_nodes + len(self.left_on_ort)
        if self.state == "compiling":
            return "Compiling in the background; ONNX Runtime answers meanwhile"
        if not total:
            return "Nothing was compiled"
        text = f"{self.compiled_nodes} of {counted(total, 'node')} compiled"
        if self.regions:
            compilers = " and ".join(sorted({region.compiler for region in self.regions}))
            text += f" in {counted(len(self.regions), 'region')} by the {compilers} compiler"
        if called := self._called_nodes().total():
            text += f", whose code calls omep's kernels for {called} of them"
        return f"{text}; {len(self.left_on_ort)} left on ONNX Runtime"

    def _called_nodes(self) -> Counter[str]:
        called: Counter[str] = Counter()
        for region in self.regions:
            called.update(region.details.get("called_nodes"))
        return called

    def _calls_note(self) -> list[str]:
        if not (called := self._called_nodes()):
            return []
        own = Counter(node.op_type for region in self.regions for node in region.nodes) - called
        return [
            f"omep's kernels, built by the embedded compiler, compute {_listed(called, 8)}.",
            f"onnx-mlir's own code computes {_listed(own, 8) or 'no node'}.",
        ]

    def __str__(self) -> str:
        padding = (region.details.get("padding") for region in self.regions)
        notes = [
            *(_PADDING_NOTES[x] for x in dict.fromkeys(padding) if x in _PADDING_NOTES),
            *self._calls_note(),
            *self.notes,
        ]
        blocks = [self.summary(), self._region_table(), self._reason_table(), "\n".join(notes)]
        return "\n\n".join(block for block in blocks if block)

    def _region_table(self) -> str:
        rows = []
        for numbers in identical_regions(self.regions):
            alike = [self.regions[number] for number in numbers]
            listed = ", ".join(map(str, numbers[:3])) + ", ..." * (len(numbers) > 3)
            times = f"{len(alike)} × " * (len(alike) > 1)
            seconds = f"{sum(region.compile_seconds for region in alike):.2f} s"
            cache = "hit" if all(region.cache_hit for region in alike) else "miss"
            compiler, nodes = alike[0].compiler, alike[0].nodes
            rows.append(
                (listed, compiler, f"{times}{len(nodes)}", seconds, cache, op_counts(nodes))
            )
        misses = dict.fromkeys(r.miss_reason for r in self.regions if r.miss_reason)
        table = format_table(("region", "compiler", "nodes", "compile", "cache", "operators"), rows)
        return "\n".join([table, *(f"Cache miss: {reason}." for reason in misses)])

    def _reason_table(self) -> str:
        by_reason: dict[str, list[NodeReport]] = defaultdict(list)
        for node in self.left_on_ort:
            by_reason[node.reason].append(node)
        rows = [(op_counts(nodes), reason) for reason, nodes in by_reason.items()]
        return format_table(("left on ONNX Runtime", "reason"), rows)


def identical_regions(regions: Sequence[RegionReport]) -> list[list[int]]:
    """The regions' numbers, in groups that have one compiler and the same operators."""
    groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for number, region in enumerate(regions):
        groups[region.compiler, *sorted(node.op_type for node in region.nodes)].append(number)
    return list(groups.values())


def merge_reports(reports: Iterable[Report]) -> Report:
    """One report for several graphs."""
    parts = list(reports)
    return Report(
        tuple(region for part in parts for region in part.regions),
        tuple(node for part in parts for node in part.left_on_ort),
        tuple(dict.fromkeys(note for part in parts for note in part.notes)),
    )


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def op_counts(nodes: Iterable[NodeReport], most: int = 4) -> str:
    return _listed(Counter(node.op_type for node in nodes), most)


def _listed(counts: Counter[str], most: int) -> str:
    text = ", ".join(f"{count} {op_type}" for op_type, count in counts.most_common(most))
    return text if len(counts) <= most else f"{text}, ..."


def printable(text: str) -> str:
    """A model's own text on one line, with nothing that a terminal would obey."""
    return "".join(c if c.isprintable() else " " for c in text)


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
