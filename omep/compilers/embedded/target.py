"""The CPU as the embedded compiler sees it: the sizes that its kernels are built with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from omep.graph import symbolic as sym
from omep.graph.symbolic import Size
from omep.native.cpu import Cpu

#: What ``omep tune`` may vary. The first value of each is the default.
CHOICES: Mapping[str, tuple[str, ...]] = {
    "gemm_block_kib": ("auto", "96", "256", "512"),
    "gemm_block_depth": ("auto", "256", "512", "1024"),
    "winograd": ("auto", "off"),
    "amx": ("auto", "off"),
}


@dataclass(frozen=True)
class Target:
    cpu: Cpu
    #: float32 elements in a vector.
    lanes: int
    #: A GEMM's register tile.
    tile_rows: int
    tile_vectors: int
    choices: Mapping[str, str]
    precision: str = "fp32"
    #: The option; or "inner" for a region whose outputs other nodes read, and so must be exact.
    padding: str = "exact"

    @classmethod
    def for_cpu(cls, cpu: Cpu, choices: Mapping[str, str], precision: str = "fp32") -> Target:
        """The choice ``geometry`` names sizes of another CPU, so that any host can test them."""
        lanes, registers = cpu.vector_bytes // 4, cpu.vector_registers
        if "geometry" in choices:
            lanes, registers = map(int, choices["geometry"].split("x"))
        rows, vectors = (8, 3) if registers >= 32 else (6, 2)
        return cls(cpu, lanes, rows, vectors, choices, precision)

    @property
    def panel(self) -> int:
        """The columns of a register tile."""
        return self.lanes * self.tile_vectors

    @property
    def is_native(self) -> bool:
        """Whether vectors are as wide as the CPU's, so that its own instructions apply."""
        return self.lanes * 4 == self.cpu.vector_bytes

    @property
    def has_avx2(self) -> bool:
        """Whether the kernels use the integer instructions of AVX2 or AVX-512."""
        return self.is_native and "avx2" in self.cpu.features

    @property
    def has_byte_dots(self) -> bool:
        """Whether one instruction sums four products of bytes exactly."""
        feature = {4: "dotprod", 8: "avxvnni", 16: "avx512vnni"}[self.lanes]
        return self.is_native and feature in self.cpu.features

    @property
    def has_arm_dots(self) -> bool:
        """Whether that instruction is Arm's, which takes signed bytes on both sides."""
        return self.has_byte_dots and self.cpu.arch == "aarch64"

    @property
    def may_saturate(self) -> bool:
        """Whether its only instruction for bytes adds two products in int16."""
        return self.has_avx2 and not self.has_byte_dots

    @property
    def multiplies_bytes(self) -> bool:
        """Whether there is any instruction for it, exact or not."""
        return self.has_avx2 or self.has_byte_dots

    @property
    def step_bytes(self) -> int:
        """Along K, in a GEMM of narrow elements. Arm's matrix instructions take two words."""
        return 8 if self.has_arm_dots and "i8mm" in self.cpu.features else 4

    @property
    def multiplies_in_bf16(self) -> bool:
        on_arm = self.step_bytes == 8 and "bf16" in self.cpu.features
        on_x86 = self.is_native and "avx512bf16" in self.cpu.features
        return self.precision == "bf16" and (on_arm or on_x86)

    @property
    def multiplies_in_int8(self) -> bool:
        return self.precision == "int8" and ("avx2" in self.cpu.features or self.has_arm_dots)

    @property
    def uses_amx(self) -> bool:
        is_able = self.cpu.has_amx and self.has_byte_dots and self.lanes == 16
        return is_able and self.choices.get("amx", "auto") == "auto"

    def has_short_rows(self, shape: Sequence[Size]) -> Size:
        """Whether reductions along the last axis are best done with one row to a lane."""
        *rows, length = shape
        is_short = sym.less(1, length) * sym.less(length, self.lanes * 3 // 4 + 1)
        return is_short * sym.less(2 * self.lanes, sym.product(rows))

    def useful_choices(self) -> Mapping[str, tuple[str, ...]]:
        """Those that make a difference on this CPU."""
        return {k: values for k, values in CHOICES.items() if k != "amx" or self.cpu.has_amx}

    def _number(self, choice: str, default: int) -> int:
        value = self.choices.get(choice, "auto")
        return default if value == "auto" else int(value)

    @property
    def flags(self) -> tuple[str, ...]:
        # CPUs with 512-bit vectors have at least 1 MiB of L2 cache.
        block_kib = self._number("gemm_block_kib", 384 if self.lanes == 16 else 144)
        sizes = {
            "LANES": self.lanes,
            "TILE_ROWS": self.tile_rows,
            "TILE_VECTORS": self.tile_vectors,
            "BLOCK_BYTES": block_kib * 1024,
            "BLOCK_DEPTH": self._number("gemm_block_depth", 512 if self.tile_rows == 8 else 768),
            "AMX": int(self.uses_amx),
            # Where there is AMX, the vector form of bf16 is no faster than float32.
            "BF16_ATTENTION": int(self.multiplies_in_bf16 and not self.cpu.has_amx),
        }
        return *self.cpu.flags, *(f"-DOMEP_{name}={size}" for name, size in sizes.items())
