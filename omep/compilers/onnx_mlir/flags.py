"""onnx-mlir's command line."""

from __future__ import annotations

import os
import re
import shlex

from omep.errors import OptionError
from omep.native.cpu import Cpu

#: omep chooses what is made, and where; the guard relies on the shapes that the model declares.
_RESERVED = re.compile(
    r"o|tag|Emit.*|shapeInformation|dimParams|store-constants-to-file|help.*|version"
)
#: LLVM's name for each level of x86, by the width of its vectors.
_X86_LEVELS = {16: "x86-64", 32: "x86-64-v3", 64: "x86-64-v4"}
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


def names_accelerator(flags: list[str]) -> bool:
    """Whether these flags, or those that onnx-mlir reads from the environment, ask for one."""
    text = " ".join([os.environ.get("ONNX_MLIR_FLAGS", ""), *flags])
    return re.search(r"(^|\s)--?maccel(=|\s+)(?!NONE\b)\w", text) is not None


def _target_flags(cpu: Cpu, llvm_cpu: str | None) -> list[str]:
    """For the CPU's feature level, which is all that a compiled model records of it.

    IBM Z and Power have no levels, and their baselines no vectors, so they get the host's own name.
    """
    if cpu.arch == "x86_64":
        return ["--march=x86-64", f"--mcpu={_X86_LEVELS[cpu.vector_bytes]}"]
    if cpu.arch == "aarch64":
        return ["--march=aarch64", "--mcpu=generic"]
    flag = "--march" if cpu.arch == "s390x" else "--mcpu"
    return [f"{flag}={llvm_cpu}"] if llvm_cpu else []


def with_defaults(flags: list[str], cpu: Cpu, llvm_cpu: str | None) -> list[str]:
    """The user's flags replace the defaults of the same names."""
    named = {_name(flag) for flag in flags}.difference(_REPEATABLE)
    if cpu.arch == "s390x" and "mcpu" in named:  # There, the two are one flag.
        named.add("march")
    defaults = ["-O3", *_target_flags(cpu, llvm_cpu), *_PARALLEL]
    return [*(flag for flag in defaults if _name(flag) not in named), *flags]
