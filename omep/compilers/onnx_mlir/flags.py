"""onnx-mlir's command line."""

from __future__ import annotations

import re
import shlex

from omep.errors import OptionError
from omep.native.cpu import Cpu

#: omep chooses what is made, and where; the guard relies on the shapes that the model declares.
_RESERVED = re.compile(
    r"o|tag|Emit.*|shapeInformation|dimParams|store-constants-to-file|help.*|version"
)
_ARCHITECTURES = {"x86_64": "x86-64", "aarch64": "aarch64"}
_MASKABLE_FEATURES = ("avx512f", "avx2", "fma")
#: onnx-mlir's parallel sum of a whole tensor counts the elements of a short one many times.
_PARALLEL = ("--parallel", "--parallelize-ops=onnx[.](?!Reduce).*")
_REPEATABLE = ("Xllc", "Xopt", "L", "l")


def _name(flag: str) -> str:
    name = flag.lstrip("-").partition("=")[0] if flag.startswith("-") else ""
    return "O" if re.fullmatch(r"O\d", name) else name


def parse_flags(text: str | None) -> list[str]:
    """Split ``compile_options`` with a shell's quoting, and none of its expansions."""
    try:
        flags = shlex.split(text or "")
    except ValueError as error:
        raise OptionError(f"compile_options={text!r} cannot be split: {error}.") from error
    for flag in flags:
        if _RESERVED.fullmatch(_name(flag)):
            raise OptionError(f"compile_options must not hold {flag}, which omep controls.")
    return flags


def _target_flags(cpu: Cpu, llvm_cpu: str | None) -> list[str]:
    if cpu.arch == "s390x":
        return [f"--march={llvm_cpu}"] if llvm_cpu else []
    # --march=native hands LLVM a CPU's name where it wants an architecture's.
    flags = [f"--march={_ARCHITECTURES[cpu.arch]}"] if cpu.arch in _ARCHITECTURES else []
    if llvm_cpu:
        flags.append(f"--mcpu={llvm_cpu}")
        if cpu.arch == "x86_64":
            # A virtual machine may lack what the CPU's name promises.
            lacking = [name for name in _MASKABLE_FEATURES if name not in cpu.features]
            flags += [f"-Xllc=-mattr=-{name}" for name in lacking]
    return flags


def with_defaults(flags: list[str], cpu: Cpu, llvm_cpu: str | None) -> list[str]:
    """The user's flags replace the defaults of the same names."""
    named = {_name(flag) for flag in flags}.difference(_REPEATABLE)
    target = _target_flags(cpu, llvm_cpu)
    if "mcpu" in named or (cpu.arch == "s390x" and "march" in named):
        target = [flag for flag in target if flag.startswith("--march") and cpu.arch != "s390x"]
    defaults = ["-O3", *target, *_PARALLEL]
    return [*(flag for flag in defaults if _name(flag) not in named), *flags]
