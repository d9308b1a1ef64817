"""Opens the EPContext nodes of a model that was compiled ahead. No compiler runs."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omep.compilers.manifest import Manifest
from omep.errors import CompiledModelError
from omep.graph.model import Array, DType, Graph, Node
from omep.hashing import digest
from omep.native.cache import open_cache
from omep.native.cpu import Cpu, host_cpu
from omep.native.loader import load_library
from omep.options import Options
from omep.provider import abi
from omep.provider.epcontext.bundle import DAMAGE, BundleReader, weight_checksum
from omep.report import NodeReport, RegionReport


@dataclass(frozen=True)
class StoredRegion:
    inputs: Sequence[tuple[str, DType]]
    outputs: Sequence[tuple[str, DType]]
    library: ctypes.CDLL
    weights: Sequence[Array]
    report: RegionReport


class ContextReader:
    def __init__(self, config: Mapping[str, str], options: Options, model_path: str) -> None:
        if not options.trust_compiled_model:
            raise CompiledModelError(
                "this model holds native code, which would run with all of your rights. If you "
                "trust where it came from, set the provider option trust_compiled_model=1"
            )
        self._options = options
        self._model_path = model_path or config.get("ep.context_file_path", "")
        self._sidecars: dict[str, BundleReader] = {}

    def open(self, graph: Graph, node: Node) -> StoredRegion:
        try:
            bundle = self._bundle(node)
            return self._open(graph, node, bundle)
        except (*DAMAGE, IndexError) as error:
            words = f"{type(error).__name__}: {error}"
            raise CompiledModelError(f"the compiled model is damaged ({words})") from error

    def _open(self, graph: Graph, node: Node, bundle: BundleReader) -> StoredRegion:
        entry = bundle.regions[abi.decode(node.attributes["partition_name"])]
        variant = _best_variant(entry["variants"])
        manifest = Manifest.from_json(variant["manifest"])
        count = len(entry["inputs"])
        inputs = _ports(graph, node.inputs[:count], entry["inputs"])
        outputs = _ports(graph, node.outputs, entry["outputs"])
        weights = _weights(graph, node.inputs[count:], entry["weights"])
        # Release 0.1 wrote no checksums.
        for name, checksum in zip(node.inputs[count:], entry.get("checksums", ()), strict=False):
            if weight_checksum(graph.constants[name]) != checksum:
                raise ValueError(f"the weight {name!r} is not the one that it was compiled with")
        nodes = tuple(NodeReport(name, op_type) for name, op_type in entry["nodes"])
        details = {**manifest.details, "compiled_ahead_for": variant["cpu"]}
        report = RegionReport(manifest.compiler, nodes, 0.0, cache_hit=True, details=details)
        library = self._load(bundle, variant["files"], manifest.library)
        return StoredRegion(
            inputs, outputs, library, [weights[i] for i in manifest.weights], report
        )

    def _bundle(self, node: Node) -> BundleReader:
        context = bytes(node.attributes["ep_cache_context"])
        if node.attributes.get("embed_mode", 1):
            return BundleReader(context)
        name = _file_name(os.fsdecode(context))
        if not self._model_path:
            raise CompiledModelError(
                f"the compiled model keeps its code in {name}: open it by its path, or set the "
                "session setting ep.context_file_path to that path"
            )
        if name not in self._sidecars:
            path = Path(self._model_path).with_name(name)
            try:
                self._sidecars[name] = BundleReader(path.read_bytes())
            except OSError as error:
                words = f"cannot read {path}, which holds the model's code: {error.strerror}"
                raise CompiledModelError(words) from error
        return self._sidecars[name]

    def _load(self, bundle: BundleReader, files: Mapping[str, str], library: str) -> ctypes.CDLL:
        contents = {_file_name(name): bundle.file(stored) for name, stored in files.items()}

        def unpack(folder: Path) -> None:
            for name, data in contents.items():
                (folder / name).write_bytes(data)

        key = digest(*contents, *contents.values())
        with open_cache(self._options.cache_dir).entry("unpacked", key, unpack) as entry:
            return load_library(entry.folder / _file_name(library))


def _file_name(name: str) -> str:
    if name in ("", "..") or Path(name).name != name:
        raise ValueError(f"{name!r} is not the name of a file")
    return name


def _best_variant(variants: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    host = host_cpu()
    fitting = [v for v in variants if host.can_run(Cpu.from_identity(v["cpu"]))]
    if not fitting:
        needs = " or ".join(_what_is_missing(host, Cpu.from_identity(v["cpu"])) for v in variants)
        raise CompiledModelError(
            f"the compiled model has no code for this CPU: it needs {needs}. Compile it on this "
            "machine, or add this CPU with `omep compile --cpu`"
        )
    return max(fitting, key=lambda variant: len(Cpu.from_identity(variant["cpu"]).features))


def _what_is_missing(host: Cpu, target: Cpu) -> str:
    return (
        "+".join(sorted(target.features - host.features))
        if host.arch == target.arch
        else target.arch
    )


def _ports(graph: Graph, names: Sequence[str], types: Sequence[int]) -> list[tuple[str, DType]]:
    """The library trusts its types, so an edited model must not change them."""
    ports = [(name, DType(number)) for name, number in zip(names, types, strict=True)]
    for name, dtype in ports:
        if graph.types[name].dtype != dtype:
            raise ValueError(f"{name!r} was {dtype.numpy} when it was compiled")
    return ports


def _weights(graph: Graph, names: Sequence[str], types: Sequence[Any]) -> list[Array]:
    for name, (number, shape) in zip(names, types, strict=True):
        weight = graph.constants.get(name)
        if weight is None or (DType.of(weight), list(weight.shape)) != (number, shape):
            raise ValueError(f"{name!r} was a constant {DType(number).numpy}{shape}")
    return [graph.constants[name] for name in names]
