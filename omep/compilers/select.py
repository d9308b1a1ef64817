"""Which compiler the options mean."""

from __future__ import annotations

import shutil

from omep.compilers.interface import Compiler, KernelCompiler
from omep.errors import OptionError
from omep.native.cpu import host_cpu
from omep.options import Options


def compiler_name(options: Options) -> str:
    if options.compiler != "auto":
        return options.compiler
    if options.compiler_path or options.compiler_image:
        return "onnx-mlir"
    if not host_cpu().has_tuned_kernels and shutil.which("onnx-mlir"):
        return "onnx-mlir"
    return "embedded"


def select_compiler(options: Options) -> Compiler:
    """Each is imported on demand, so that a session pays only for the compiler that it uses."""
    if compiler_name(options) == "onnx-mlir":
        from omep.compilers.onnx_mlir.compiler import OnnxMlirCompiler

        return OnnxMlirCompiler(options, lambda: _embedded(options))
    if options.runtime == "om_pyrt":
        raise OptionError("runtime=om_pyrt runs only onnx-mlir's code: set compiler=onnx-mlir too.")
    if options.kernels == "onnx-mlir":
        raise OptionError("kernels=onnx-mlir needs that compiler: set compiler=onnx-mlir too.")
    return _embedded(options)


def _embedded(options: Options) -> KernelCompiler:
    from omep.compilers.embedded.compiler import EmbeddedCompiler

    return EmbeddedCompiler(options)
