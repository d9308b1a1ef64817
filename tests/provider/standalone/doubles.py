"""Compiled models around region_double.c."""

from pathlib import Path

import numpy as np

from omep.native.cpu import host_cpu
from omep.native.toolchain import compile_object, link_library
from omep.provider.epcontext.bundle import Bundle
from tests import support

FEED = {"x": np.ones(2, np.float32)}


def build(folder, name, source, *flags, linking=()):
    if isinstance(source, str):
        (folder / "source.c").write_text(source)
        source = folder / "source.c"
    compile_object(source, folder / "object.o", flags, 60)
    link_library([folder / "object.o"], folder / name, 60, flags=[f"-L{folder}", *linking])
    return {name: (folder / name).read_bytes()}


def region(folder, number, abi=2, linking=()):
    flags = f"-DNUMBER={number}", f"-DABI={abi}"
    source = Path(__file__).with_name("region_double.c")
    return build(folder, "region.so", source, *flags, linking=linking)


def region_with_companions(folder, number):
    """Linked as onnx-mlir's are: only the region has a search path, and none has a soname."""
    files = build(folder, "libdeep.so", f"int deep(void) {{ return {number}; }}")
    source = "int deep(void); int companion(void) { return deep(); }"
    files |= build(folder, "libmodel.so", source, linking=["-l:libdeep.so"])
    linking = "-rpath=$ORIGIN", "-l:libmodel.so", "-l:libdeep.so"
    return {**files, "layout.json": b"{}", **region(folder, "companion()", linking=linking)}


def model_of(files=None, variants=None):
    """``variants`` has the files for each CPU."""
    bundle, listed = Bundle(1), []
    for cpu, its_files in (variants or {host_cpu().arch: files}).items():
        manifest = {"compiler": "double", "library": "region.so", "weights": [], "details": {}}
        stored = {name: bundle.add_file(data) for name, data in its_files.items()}
        listed.append({"cpu": cpu, "manifest": manifest, "files": stored})
    bundle.regions["r"] = {"inputs": [1], "outputs": [1], "weights": [], "nodes": []}
    bundle.regions["r"]["variants"] = listed
    attributes = {"source": support.PROVIDER, "partition_name": "r", "domain": "com.microsoft"}
    node = support.node("EPContext", "x", "y", ep_cache_context=bundle.to_bytes(), **attributes)
    return support.model([node], FEED, {"y": [2]}).SerializeToString()
