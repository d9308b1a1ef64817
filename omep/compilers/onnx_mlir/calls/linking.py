"""Has the kernels of a region's calls built, once for all the calls that are alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omep.compilers.interface import KernelCompiler
from omep.compilers.onnx_mlir.program import KernelCall
from omep.graph.fingerprint import fingerprint
from omep.graph.model import Graph


@dataclass(frozen=True)
class LinkedCall:
    #: How the names of its kernel's two functions begin.
    function: str
    input_count: int
    #: Positions among the weights that the region is prepared with.
    weights: tuple[int, ...]


@dataclass(frozen=True)
class LinkedKernels:
    calls: Sequence[LinkedCall] = ()
    objects: Sequence[Path] = ()
    #: As ``Manifest.weights``.
    weights: tuple[int, ...] = ()
    #: For the report.
    details: dict[str, Any] = field(default_factory=dict)


def build_kernels(
    calls: Sequence[KernelCall], compiler: KernelCompiler, folder: Path, timeout: float
) -> LinkedKernels:
    by_key: dict[str, str] = {}
    graphs: dict[str, Graph] = {}
    names = []
    for call in calls:
        names.append(by_key.setdefault(fingerprint(call.graph).key, f"omep_kernel_{len(by_key)}"))
        graphs.setdefault(names[-1], call.graph)
    built = compiler.compile_functions(graphs, folder, timeout)
    places: dict[int, int] = {}
    linked = []
    for call, name in zip(calls, names, strict=True):
        own = (places.setdefault(call.constants[i], len(places)) for i in built.weights[name])
        linked.append(LinkedCall(name, len(call.graph.inputs), tuple(own)))
    nodes = Counter(op_type for call in calls for op_type in call.op_types)
    details = {"kernels": built.kernels, "calls": len(calls), "called_nodes": dict(nodes)}
    return LinkedKernels(linked, built.objects, tuple(places), details)
