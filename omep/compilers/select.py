"""Which compiler the options mean."""

from __future__ import annotations

import importlib
import shutil

from omep.compilers.interface import Compiler
from omep.errors import OptionError
from omep.native.cpu import host_cpu
from omep.options import Options

#: Imported on demand, so that a session pays only for the compiler that it uses.
_COMPILERS = {
    "embedded": ("omep.compilers.embedded.compiler", "EmbeddedCompiler"),
    "onnx-mlir": ("omep.compilers.onnx_mlir.compiler", "OnnxMlirCompiler"),
}


def compiler_name(options: Options) -> str:
    if options.compiler != "auto":
        return options.compiler
    if options.compiler_path or options.compiler_image:
        return "onnx-mlir"
    if not host_cpu().has_tuned_kernels and shutil.which("onnx-mlir"):
        return "onnx-mlir"
    return "embedded"


def select_compiler(options: Options) -> Compiler:
    name = compiler_name(options)
    if options.runtime == "om_pyrt" and name != "onnx-mlir":
        raise OptionError("runtime=om_pyrt runs only onnx-mlir's code: set compiler=onnx-mlir too.")
    module, class_name = _COMPILERS[name]
    compiler: Compiler = getattr(importlib.import_module(module), class_name)(options)
    return compiler
