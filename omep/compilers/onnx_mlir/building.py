"""Compiling a region: onnx-mlir builds each stage, and omep's toolchain the adapter."""

from __future__ import annotations

import json
import re
import shlex
import time
from collections.abc import Sequence
from pathlib import Path

import onnx

from omep.compilers.interface import KernelCompiler
from omep.compilers.manifest import Manifest
from omep.compilers.onnx_mlir.calls.linking import LinkedKernels, build_kernels
from omep.compilers.onnx_mlir.discovery import Installation
from omep.compilers.onnx_mlir.lowering import lower
from omep.compilers.onnx_mlir.pyrt import LAYOUT_FILE, library_name
from omep.compilers.onnx_mlir.region_header import layout_of, render_header
from omep.errors import CompileError, CompileTimeoutError, OptionError
from omep.graph.fingerprint import fingerprint
from omep.graph.model import Graph
from omep.graph.onnx_io import to_model
from omep.hashing import digest
from omep.native.toolchain import compile_object, link_library

_SOURCES = Path(__file__).parent / "adapter"
_SLACK = "slack.o"
_NO_OPENMP = "libompruntime.a"
_LIBRARY = "region.so"
#: A larger model is not kept beside its library, which holds the same weights.
_LARGEST_KEPT_MODEL = 1 << 20
#: Progress lines, and a warning that --mcpu is ignored, which LLVM gets all the same.
_CHATTER = re.compile(r"(\[\d+/\d+\] .*\(\d+s\) .*|Warning: Got .*--mcpu.*)\n*")
_BAD_FLAG = re.compile(
    r"Unknown command line argument.*|for the -\S+ option: .*|Too many positional.*"
)


def build_region(
    region: Graph,
    folder: Path,
    timeout: float,
    installation: Installation,
    flags: Sequence[str],
    identity: str,
    kernels: KernelCompiler | None,
) -> Manifest:
    deadline = time.monotonic() + timeout
    lowered = lower(region, (lambda graph: not kernels.survey(graph).refusals) if kernels else None)
    # Libraries of one name, and symbols of one tag, are loaded once in a process.
    unique = digest(identity, fingerprint(region, with_weights=True).key)[:24]
    tags = [f"r{unique}s{i}" if stage.outputs else None for i, stage in enumerate(lowered.stages)]
    libraries = [library_name(tag) for tag in tags if tag]
    # For an onnx-mlir that was built without OpenMP: the adapter supplies the functions.
    (folder / _NO_OPENMP).write_bytes(b"!<arch>\n")
    try:
        compile_object(_SOURCES / "slack.c", folder / _SLACK, ["-O1", "-fno-builtin"], timeout)
        for stage, tag in zip(lowered.stages, tags, strict=True):
            if tag:
                _compile_stage(stage.graph, tag, folder, installation, flags, deadline)
        linked = LinkedKernels()
        if kernels and (calls := lowered.program.calls):
            linked = build_kernels(calls, kernels, folder, deadline - time.monotonic())
        (folder / "region.h").write_text(render_header(lowered, tags, linked.calls), "utf-8")
        _build_adapter(folder, linked.objects, libraries, deadline)
    except CompileTimeoutError as error:
        words = f"onnx-mlir did not finish in {timeout:.3g} s (see compile_timeout)"
        raise CompileTimeoutError(words) from error
    for name in (_SLACK, _NO_OPENMP):
        (folder / name).unlink()
    (folder / LAYOUT_FILE).write_text(json.dumps(layout_of(lowered, tags)), "utf-8")
    details = {
        "version": installation.version,
        "flags": shlex.join(flags),
        "stages": len(libraries),
        **linked.details,
    }
    return Manifest("onnx-mlir", _LIBRARY, linked.weights, (*libraries, LAYOUT_FILE), details)


def _compile_stage(
    graph: Graph,
    tag: str,
    folder: Path,
    installation: Installation,
    flags: Sequence[str],
    deadline: float,
) -> None:
    if sum(array.nbytes for array in graph.constants.values()) >= onnx.checker.MAXIMUM_PROTOBUF:
        raise CompileError("onnx-mlir cannot put more than 2 GB of weights in one library")
    source, library = folder / f"{tag}.onnx", folder / library_name(tag)
    source.write_bytes(to_model(graph).SerializeToString())
    own = ["--EmitLib", "--store-constants-to-file=false", "-L.", f"-l:{_SLACK}", f"--tag={tag}"]
    arguments = [*flags, *own, "-o", library.stem, source.name]
    try:
        words = installation.run(arguments, folder, deadline - time.monotonic())
    except CompileError as error:
        if found := _BAD_FLAG.search(str(error)):
            words = f"onnx-mlir does not accept `{shlex.join(flags)}`: {found[0]}"
            raise OptionError(f"{words} (see compile_options)") from error
        raise type(error)(_own_words(str(error))) from error
    if not library.is_file():
        raise CompileError(f"onnx-mlir made no library: {_own_words(words)}")
    if source.stat().st_size > _LARGEST_KEPT_MODEL:
        source.unlink()


def _own_words(output: str) -> str:
    return _CHATTER.sub("", output).strip()


def _build_adapter(
    folder: Path, kernels: Sequence[Path], libraries: Sequence[str], deadline: float
) -> None:
    # Sizes wrap in onnx-mlir's code, so they must in the guard.
    flags = ["-std=gnu11", "-O1", "-fwrapv", f"-I{folder.absolute()}"]
    adapter = folder / "adapter.o"
    objects = [adapter, *kernels]
    compile_object(_SOURCES / "adapter.c", adapter, flags, deadline - time.monotonic(), libc=True)
    linking = ["-rpath=$ORIGIN", f"-L{folder.absolute()}", *(f"-l:{name}" for name in libraries)]
    link_library(
        objects,
        folder / _LIBRARY,
        deadline - time.monotonic(),
        flags=linking,
    )
    for path in objects:
        path.unlink()
