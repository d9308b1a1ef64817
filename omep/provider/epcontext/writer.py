"""Makes the EPContext nodes of a model that is compiled ahead.

A node holds only code. The weights stay initializers, as its last inputs, so ONNX Runtime stores
and maps them as it does any model's, and the code for every CPU shares them.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omep._version import __version__
from omep.errors import CompiledModelError, OptionError
from omep.files import replacing
from omep.graph.model import DType, Graph, TensorType
from omep.hashing import digest
from omep.native.cpu import Cpu, host_cpu, named_cpu
from omep.native.platform.targets import Platform
from omep.options import PROVIDER_NAME, Options
from omep.planning.jobs import PlannedRegion
from omep.planning.planner import plan_graph
from omep.provider import abi, library
from omep.provider.epcontext import CPUS_KEY
from omep.provider.epcontext.bundle import Bundle, compatibility_of, format_for, weight_checksum
from omep.provider.epcontext.shim_note import ShimNote
from omep.provider.graph_reader import Offer
from omep.report import RegionReport

SIDECAR_SUFFIX = ".omep"
#: An EPContext node takes no weight whose elements share bytes, so it takes a twin of uint8 with
#: this after its name. A library is never told its weights' types.
BYTES_SUFFIX = ".omep_bytes"


@dataclass(frozen=True)
class ContextNode:
    inputs: tuple[str, ...]
    outputs: Mapping[str, TensorType]
    attributes: dict[str, int | bytes]
    #: The name of the body that it belongs in; ``None`` for the model's own graph.
    body: str | None
    #: The outputs of all the nodes that it stands for.
    replaces: frozenset[str]

    def create(self, shim: ctypes.CDLL, name: str) -> int | None:
        """ONNX Runtime's own object for the node."""
        made = (ctypes.c_void_p * len(self.attributes))()
        for index, (key, value) in enumerate(self.attributes.items()):
            data = value if isinstance(value, bytes) else ctypes.byref(ctypes.c_int64(value))
            slot = ctypes.byref(made, index * ctypes.sizeof(ctypes.c_void_p))
            size = len(value) if isinstance(value, bytes) else -1
            abi.check(shim, shim.omep_new_attribute(key.encode(), data, size, slot))
        inputs, outputs = (
            abi.array_of(ctypes.c_char_p, [abi.encode(value) for value in names])
            for names in (self.inputs, self.outputs)
        )
        node = ctypes.c_void_p()
        lists = inputs, len(inputs), outputs, len(outputs), made, len(made)
        abi.check(shim, shim.omep_new_context_node(abi.encode(name), *lists, ctypes.byref(node)))
        return node.value


class ContextWriter:
    def __init__(self, config: Mapping[str, str], options: Options) -> None:
        self._options = options
        self._embed = config.get("ep.context_embed_mode", "0") == "1"
        self._ort_saves = config.get("ep.context_enable") == "1"
        self._output = config.get("ep.context_file_path", "")
        self._cpus = list(dict.fromkeys(map(_cpu_named, config.get(CPUS_KEY, "host").split(","))))
        self.compatibility = compatibility_of(self._cpus)

    def describe(
        self, regions: Sequence[tuple[PlannedRegion, RegionReport]], offer: Offer
    ) -> list[ContextNode]:
        shared = Bundle(format_for(self._cpus))
        nodes = []
        for index, (planned, report) in enumerate(regions):
            bundle = Bundle(format_for(self._cpus)) if self._embed else shared
            name = f"region{index}"
            bundle.regions[name], weights = self._entry(bundle, planned, report)
            attributes: dict[str, int | bytes] = {
                "source": PROVIDER_NAME.encode(),
                "ep_sdk_version": __version__.encode(),
                "hardware_architecture": " ".join(cpu.identity for cpu in self._cpus).encode(),
                "partition_name": name.encode(),
                "embed_mode": int(self._embed),
                "ep_cache_context": bundle.to_bytes() if self._embed else b"",
            }
            graph = planned.graph
            outputs = {value: graph.types[value] for value in graph.outputs}
            body = offer.scope.graph_name if offer.scope else None
            made = frozenset(value for node in graph.nodes for value in node.outputs if value)
            nodes.append(ContextNode((*graph.inputs, *weights), outputs, attributes, body, made))
        if nodes:
            shim = library.shim_bytes(self._options.cache_dir)
            nodes[0].attributes["notes"] = ShimNote.of(library.shim_identity(), shim).to_bytes()
        if nodes and not self._embed:
            sidecar = self._write_sidecar(shared.to_bytes(), offer.model_path)
            for node in nodes:
                node.attributes["ep_cache_context"] = os.fsencode(sidecar)
        return nodes

    def _entry(
        self, bundle: Bundle, planned: PlannedRegion, report: RegionReport
    ) -> tuple[dict[str, Any], list[str]]:
        graph = planned.graph
        constants = list(graph.constants)
        weights: dict[str, int] = {}
        variants = []
        for cpu in self._cpus:
            built = planned if cpu == host_cpu() else self._build_for(cpu, planned)
            manifest = built.manifest
            used = [weights.setdefault(constants[i], len(weights)) for i in manifest.weights]
            names = (manifest.library, *manifest.companions)
            files = {name: bundle.add_file((built.folder / name).read_bytes()) for name in names}
            stored = replace(manifest, weights=tuple(used)).to_json()
            variants.append(
                {"system": cpu.system, "cpu": cpu.identity, "manifest": stored, "files": files}
            )
        entry = {
            "inputs": [int(graph.types[name].dtype) for name in graph.inputs],
            "outputs": [int(graph.types[name].dtype) for name in graph.outputs],
            "weights": [_weight_type(graph, name) for name in weights],
            "checksums": [weight_checksum(graph.constants[name]) for name in weights],
            "nodes": [(node.name, node.op_type) for node in report.nodes],
            "variants": variants,
        }
        return entry, self._weight_names(graph, list(weights))

    def _weight_names(self, graph: Graph, weights: Sequence[str]) -> list[str]:
        twins = [name for name in weights if graph.types[name].dtype.is_packed]
        if twins and self._ort_saves:
            label = graph.types[twins[0]].dtype.label
            raise CompiledModelError(
                f"ONNX Runtime cannot save the {label} weight {twins[0]!r} with compiled code, "
                "though `omep compile` can"
            )
        return [name + BYTES_SUFFIX if name in twins else name for name in weights]

    def _build_for(self, cpu: Cpu, planned: PlannedRegion) -> PlannedRegion:
        if planned.manifest.compiler != "embedded":
            raise OptionError(f"{planned.manifest.compiler} compiles only for the host's CPU.")
        from omep.compilers.embedded.compiler import EmbeddedCompiler

        options = replace(self._options, placement="all", on_error="raise")
        plan = plan_graph(planned.graph, options, EmbeddedCompiler(options, cpu), load=False)
        if [_signature(region.graph) for region in plan.regions] != [_signature(planned.graph)]:
            reason = next(iter(plan.refusals.values()), "it splits")
            raise CompiledModelError(f"a region cannot be compiled for {cpu.identity}: {reason}")
        return plan.regions[0]

    def _write_sidecar(self, data: bytes, model_path: str) -> str:
        """Named for its contents, so it never replaces the code of another model."""
        if not (self._output or model_path):
            raise OptionError("Set ep.context_file_path, or ep.context_embed_mode=1.")
        beside = Path(self._output or model_path)
        path = beside.with_name(f"{beside.stem}.{digest(data)[:12]}{SIDECAR_SUFFIX}")
        try:
            with replacing(path) as partial:
                partial.write_bytes(data)
        except OSError as error:
            raise CompiledModelError(f"cannot write {path}: {error.strerror}") from error
        return path.name


def _cpu_named(text: str) -> Cpu:
    target, _, name = text.rpartition(":")
    return named_cpu(name, Platform.parse(target) if target else None)


def _weight_type(graph: Graph, name: str) -> tuple[int, tuple[int, ...]]:
    dtype = graph.types[name].dtype
    return int(DType.UINT8 if dtype.is_packed else dtype), graph.constants[name].shape


def _signature(graph: Graph) -> object:
    return graph.inputs, graph.outputs, tuple(graph.constants)
