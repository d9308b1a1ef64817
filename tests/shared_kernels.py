"""Compiles each kernel once for the whole run, whatever cache a test uses.

omep keys a kernel's object by all its flags, but most macros and test doubles change few kernels.
Here the key is the unoptimised LLVM code that comes of them. Generated C is always compiled anew.
"""

import contextlib
import shutil

import pytest

from omep.compilers.embedded import build
from omep.compilers.embedded.kernels.headers import KERNELS
from omep.hashing import digest
from omep.native.toolchain import compile_object, toolchain_identity

_PREPROCESSOR_FLAGS = ("-D", "-U", "-I", "-include")
_FRONT_END_ONLY = ("-emit-llvm", "-Xclang", "-disable-llvm-passes")


@contextlib.contextmanager
def shared_kernels(cache):
    keys = {}

    def compile_once(source, output, flags, timeout):
        def compile_into(folder):
            compile_object(source, folder / "kernel.o", flags, timeout)

        if KERNELS not in source.parents:
            return compile_object(source, output, flags, timeout)
        if (source, flags) not in keys:
            compile_object(source, output, (*flags, *_FRONT_END_ONLY), timeout)
            others = (flag for flag in flags if not flag.startswith(_PREPROCESSOR_FLAGS))
            keys[source, flags] = digest(toolchain_identity(), output.read_bytes(), *others)
        with cache.entry("shared-kernel", keys[source, flags], compile_into) as entry:
            shutil.copyfile(entry.folder / "kernel.o", output)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "compile_object", compile_once)
        yield
