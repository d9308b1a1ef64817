"""The embedded compiler behind the common interface."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from omep.compilers.embedded.target import Target
from omep.compilers.interface import SOURCES, Functions, KernelCompiler, Survey
from omep.compilers.manifest import Manifest
from omep.errors import OmepWarning
from omep.graph.model import Graph
from omep.hashing import digest, source_digest
from omep.native.cache import open_cache
from omep.native.cpu import Cpu, host_cpu
from omep.options import Options

#: What a CPU must have for each lower precision.
_NEEDED = {"bf16": "AVX-512 BF16 or Arm's bf16", "int8": "AVX2 or Arm's dotprod"}


class EmbeddedCompiler(KernelCompiler):
    """Its parts are imported when they are needed, which on a warm start is never."""

    name = "embedded"
    embeds_weights = False

    def __init__(self, options: Options, cpu: Cpu | None = None) -> None:
        self._options = options
        choices = dict(options.kernel_choices)
        if options.winograd == "off":
            choices["winograd"] = "off"
        target = Target.for_cpu(cpu or host_cpu(), choices, options.precision)
        self._target = replace(target, padding=options.padding)
        is_lowered = self._target.multiplies_in_bf16 or self._target.multiplies_in_int8
        if (needed := _NEEDED.get(options.precision)) and not is_lowered:
            message = f"precision={options.precision} needs a CPU with {needed}, so it runs in fp32"
            warnings.warn(message, OmepWarning, stacklevel=1)

    def identity(self) -> str:
        target = self._target
        facts = (
            *target.flags,
            repr((target.multiplies_in_bf16, target.multiplies_in_int8)),
            target.padding,
            # Only a region that is built for ``dump_dir`` has its IR beside it.
            repr(self._options.dump_dir is None),
            repr(sorted(target.choices.items())),
        )
        return digest(source_digest(*SOURCES), *facts)

    def choices(self) -> Mapping[str, Sequence[str]]:
        fixed = {"winograd": ("off",)} if self._options.winograd == "off" else {}
        return {**self._target.useful_choices(), **fixed}

    def survey(self, graph: Graph) -> Survey:
        from omep.compilers.embedded.pipeline import survey

        return survey(graph, self._target)

    def compile(self, region: Graph, folder: Path, timeout: float) -> Manifest:
        from omep.compilers.embedded.build import build_library, library_name
        from omep.compilers.embedded.pipeline import generate

        target = replace(self._target, padding="inner") if region.is_inner else self._target
        source = generate(region, target, folder if self._options.dump_dir else None)
        build_library(source, self._target, open_cache(self._options.cache_dir), folder, timeout)
        details = {"cpu": self._target.cpu.identity, "kernels": sorted(source.kernels)}
        details |= {"padding": source.padding} if source.padding else {}
        return Manifest(self.name, library_name(target), source.weights, details=details)

    def compile_functions(
        self, graphs: Mapping[str, Graph], folder: Path, timeout: float
    ) -> Functions:
        from omep.compilers.embedded.build import build_objects
        from omep.compilers.embedded.pipeline import generate

        target, cache = replace(self._target, padding="inner"), open_cache(self._options.cache_dir)
        sources = {name: generate(graph, target) for name, graph in graphs.items()}
        return Functions(
            build_objects(sources, target, cache, folder, timeout),
            {name: source.weights for name, source in sources.items()},
            sorted({kernel for source in sources.values() for kernel in source.kernels}),
        )
