"""The CPU that code is built for. Features have clang's names."""

from __future__ import annotations

import functools
import os
import re
import warnings
from dataclasses import dataclass, field, replace

from omep.errors import OptionError
from omep.native.platform import host
from omep.native.platform.targets import PLATFORMS, SYSTEM, Platform
from omep.options import suggestion

_AVX2 = frozenset({"ssse3", "sse4.1", "sse4.2", "avx", "avx2", "fma", "f16c", "bmi", "bmi2"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}

#: The kernel's names for the features that matter, where they are not clang's.
_KERNEL_NAMES = {
    "sse4_1": "sse4.1",
    "sse4_2": "sse4.2",
    "bmi1": "bmi",
    "avx_vnni": "avxvnni",
    "avx512_vnni": "avx512vnni",
    "avx512_bf16": "avx512bf16",
    "asimddp": "dotprod",
}


@dataclass(frozen=True)
class Cpu:
    arch: str
    features: frozenset[str] = frozenset()
    #: Whether it has Intel's matrix unit. Code that counts on it also runs without it, so it is no
    #: part of the identity.
    has_amx: bool = field(default=False, compare=False)
    #: The operating system that the code is for. It is recorded beside the identity.
    system: str = SYSTEM

    @property
    def platform(self) -> Platform:
        return Platform(self.system, self.arch)

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx2" in self.features else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.arch == "x86_64" and "avx512f" not in self.features else 32

    @property
    def has_tuned_kernels(self) -> bool:
        return self.arch in ("x86_64", "aarch64")

    @property
    def flags(self) -> tuple[str, ...]:
        target = f"--target={self.platform.triple}"
        if self.arch == "aarch64":
            extensions = "".join(f"+{name}" for name in sorted(self.features - {"neon"}))
            # Outlined atomics would need libgcc at link time.
            return target, f"-march=armv8-a{extensions}", "-mno-outline-atomics"
        width = ("-mprefer-vector-width=512",) if self.vector_bytes == 64 else ()
        return target, *(f"-m{name}" for name in sorted(self.features)), *width

    @property
    def identity(self) -> str:
        return "+".join([self.arch, *sorted(self.features)])

    @classmethod
    def from_identity(cls, identity: str, system: str = SYSTEM) -> Cpu:
        arch, *features = identity.split("+")
        return cls(arch, frozenset(features), system=system)

    def can_run(self, target: Cpu) -> bool:
        return self.platform == target.platform and target.features <= self.features


NAMED_CPUS = {
    "sse2": Cpu("x86_64"),
    "avx2": Cpu("x86_64", _AVX2),
    "avx2-vnni": Cpu("x86_64", _AVX2 | {"avxvnni"}),
    "avx512": Cpu("x86_64", _AVX512),
    "avx512-vnni": Cpu("x86_64", _AVX512 | {"avx512vnni"}),
    "avx512-bf16": Cpu("x86_64", _AVX512 | {"avx512vnni", "avx512bf16"}),
    "neon": Cpu("aarch64", frozenset({"neon"})),
    "neon-dotprod": Cpu("aarch64", frozenset({"neon", "dotprod"})),
    "neon-i8mm": Cpu("aarch64", frozenset({"neon", "dotprod", "i8mm"})),
    "neon-bf16": Cpu("aarch64", frozenset({"neon", "dotprod", "i8mm", "bf16"})),
}
#: As compilers and the kernel call them.
_OTHER_NAMES = {
    "native": "host",
    "x8664": "sse2",
    "x8664v3": "avx2",
    "x8664v4": "avx512",
    "avxvnni": "avx2-vnni",
    "aarch64": "neon",
    "arm64": "neon",
    "dotprod": "neon-dotprod",
    "i8mm": "neon-i8mm",
}


def named_cpu(name: str, platform: Platform | None = None) -> Cpu:
    """One of ``NAMED_CPUS``, "host", or "portable" for any CPU of the architecture.

    On a platform that is not the host's, "host" is "portable".
    """
    names = ["host", "portable", *NAMED_CPUS]
    spellings = {_plain(one): one for one in names} | _OTHER_NAMES
    if (known := spellings.get(_plain(name))) is None:
        hint = suggestion(name.lower(), names)
        raise OptionError(f"No CPU is named {name!r}; the names are {', '.join(names)}.{hint}")
    target = platform or Platform.host()
    if known == "host" and target == Platform.host():
        return host_cpu()
    cpu = NAMED_CPUS.get(known) or cpu_from_cpuinfo(target.arch, "")
    if platform and cpu.arch != platform.arch:
        raise OptionError(f"{known} is no CPU of {platform.name}.")
    # Where the host's system has no such architecture, the code is for Linux.
    system = target.system if Platform(target.system, cpu.arch) in PLATFORMS else "linux"
    return replace(cpu, system=system)


def _plain(name: str) -> str:
    """AVX-512 VNNI, avx512_vnni and avx512-vnni are one name."""
    return re.sub(r"[\s_+-]", "", name.lower())


def cpu_from_cpuinfo(arch: str, cpuinfo: str) -> Cpu:
    """Features come in whole levels, so that kernels need not allow for odd mixtures."""
    lines = (line.partition(":") for line in cpuinfo.splitlines())
    cores = {words for label, _, words in lines if label.strip() in ("flags", "Features")}
    shared = set.intersection(*(set(words.split()) for words in cores)) if cores else set()
    found = frozenset(_KERNEL_NAMES.get(name, name) for name in shared)
    if arch == "aarch64":
        return Cpu(arch, found & {"dotprod", "i8mm", "bf16"} | {"neon"})
    if arch == "x86_64" and found >= _AVX512:
        features = _AVX512 | found & {"avxvnni", "avx512vnni", "avx512bf16"}
        return Cpu(arch, features, has_amx=found >= {"amx_tile", "amx_int8", "amx_bf16"})
    if arch == "x86_64" and found >= _AVX2:
        return Cpu(arch, _AVX2 | found & {"avxvnni"})
    return Cpu(arch)


@functools.cache
def _detected_cpu() -> Cpu:
    return cpu_from_cpuinfo(Platform.host().arch, host.cpuinfo())


def host_cpu() -> Cpu:
    """This machine's CPU, or the lesser one that ``OMEP_CPU`` names."""
    name = os.environ.get("OMEP_CPU", "").strip().lower() or "host"
    if _plain(name) in ("host", "native"):
        return _detected_cpu()
    if not _detected_cpu().can_run(cpu := named_cpu(name)):
        raise OptionError(f"OMEP_CPU is {name}, but this CPU cannot run such code.")
    return cpu


def describe_host() -> str:
    cpu = host_cpu()
    model = re.search(r"^model name\s*:\s*(.+)", host.cpuinfo(), re.MULTILINE)
    levels = [name for name, level in NAMED_CPUS.items() if cpu.can_run(level)]
    return f"{model[1] if model else cpu.arch} ({levels[-1] if levels else 'portable'})"


def usable_cores() -> int:
    """How many compilers can run at once, within the affinity and a container's CPU quota."""
    import loky  # A warm start never asks, and need not wait for the import.

    warnings.filterwarnings("ignore", category=EncodingWarning, module="loky")
    count: int = loky.cpu_count()
    return count
