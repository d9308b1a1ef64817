"""onnx-mlir behind the compiler interface. A warm start imports no more than this does."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from omep.compilers.interface import SOURCES, Compiler, KernelCompiler, RunHandler, Survey
from omep.compilers.manifest import Manifest
from omep.compilers.onnx_mlir.discovery import find_onnx_mlir
from omep.compilers.onnx_mlir.flags import names_accelerator, parse_flags, with_defaults
from omep.graph.model import Graph
from omep.hashing import digest, source_digest
from omep.native.cpu import host_cpu
from omep.options import Options


class OnnxMlirCompiler(Compiler):
    name = "onnx-mlir"
    embeds_weights = True

    def __init__(
        self, options: Options, kernel_compiler: Callable[[], KernelCompiler] | None = None
    ) -> None:
        """Raises if onnx-mlir or om_pyrt is missing, or the flags cannot be used.

        Without a way to make the compiler of omep's kernels, onnx-mlir compiles every node.
        """
        own_flags = parse_flags(options.compile_options)
        self._uses_om_pyrt = options.runtime == "om_pyrt"
        self.installation = find_onnx_mlir(options)
        self.flags = with_defaults(own_flags, host_cpu(), self.installation.host_cpu)
        suits_kernels = host_cpu().has_tuned_kernels and not names_accelerator(own_flags)
        calls_out = options.kernels == "omep" or (options.kernels == "auto" and suits_kernels)
        self._kernels = kernel_compiler() if kernel_compiler and calls_out else None
        if self._uses_om_pyrt:
            from omep.compilers.onnx_mlir.pyrt import import_om_pyrt

            import_om_pyrt()

    def identity(self) -> str:
        kernels = self._kernels.identity() if self._kernels else ""
        rest = digest(self.installation.identity, source_digest(*SOURCES), kernels)
        return " | ".join([self.installation.version, *self.flags, host_cpu().identity, rest])

    def survey(self, graph: Graph) -> Survey:
        from omep.compilers.onnx_mlir.lowering import survey

        return survey(graph)

    def compile(self, region: Graph, folder: Path, timeout: float) -> Manifest:
        from omep.compilers.onnx_mlir.building import build_region

        return build_region(
            region, folder, timeout, self.installation, self.flags, self.identity(), self._kernels
        )

    def host_call(self, manifest: Manifest, folder: Path) -> RunHandler | None:
        if not self._uses_om_pyrt:
            return None
        from omep.compilers.onnx_mlir.pyrt import PyrtRegion

        return PyrtRegion(manifest, folder)
