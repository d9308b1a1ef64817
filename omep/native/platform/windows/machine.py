"""The CPU, which Windows does not describe in full: its own instructions are asked."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

from omep.native.platform.windows import api

#: Python cannot run an instruction, and a compiled model must open where there is no compiler.
#: Both functions take the address of EAX, EBX, ECX and EDX, and update them there.
_CPUID = bytes.fromhex(
    "53"  # push rbx
    "4989c8"  # mov r8, rcx
    "418b00 418b4808"  # mov eax, [r8]; mov ecx, [r8+8]
    "0fa2"  # cpuid
    "418900 41895804 41894808 4189500c"  # mov [r8], eax; ... mov [r8+12], edx
    "5b c3"  # pop rbx; ret
)
_XGETBV = bytes.fromhex(
    "4989c8 31c9"  # mov r8, rcx; xor ecx, ecx
    "0f01d0"  # xgetbv
    "418900 c3"  # mov [r8], eax; ret
)
_COMMIT_AND_RESERVE, _READ_WRITE, _EXECUTE_READ = 0x3000, 0x4, 0x20
_EAX, _EBX, _ECX, _EDX = range(4)
_OSXSAVE = 27
#: The register states that the system must save, without which an instruction faults.
_YMM, _ZMM, _TILES = 0x6, 0xE6, 0x60000
#: By Linux's name: the leaf, the subleaf, the register, the bit and the state.
_FEATURES = {
    "ssse3": (1, 0, _ECX, 9, 0),
    "sse4_1": (1, 0, _ECX, 19, 0),
    "sse4_2": (1, 0, _ECX, 20, 0),
    "avx": (1, 0, _ECX, 28, _YMM),
    "fma": (1, 0, _ECX, 12, _YMM),
    "f16c": (1, 0, _ECX, 29, _YMM),
    "bmi1": (7, 0, _EBX, 3, 0),
    "bmi2": (7, 0, _EBX, 8, 0),
    "avx2": (7, 0, _EBX, 5, _YMM),
    "avx_vnni": (7, 1, _EAX, 4, _YMM),
    "avx512f": (7, 0, _EBX, 16, _ZMM),
    "avx512dq": (7, 0, _EBX, 17, _ZMM),
    "avx512bw": (7, 0, _EBX, 30, _ZMM),
    "avx512vl": (7, 0, _EBX, 31, _ZMM),
    "avx512_vnni": (7, 0, _ECX, 11, _ZMM),
    "avx512_bf16": (7, 1, _EAX, 5, _ZMM),
    "amx_bf16": (7, 0, _EDX, 22, _TILES),
    "amx_tile": (7, 0, _EDX, 24, _TILES),
    "amx_int8": (7, 0, _EDX, 25, _TILES),
}
_NAME_LEAVES = (0x80000002, 0x80000003, 0x80000004)


@functools.cache
def _function(code: bytes) -> Callable[[Any], None]:
    request = None, len(code), _COMMIT_AND_RESERVE, _READ_WRITE
    page = api.checked("kernel32", "VirtualAlloc", "p:pzuu", *request)
    ctypes.memmove(page, code, len(code))
    previous = ctypes.byref(ctypes.c_uint32())
    api.checked("kernel32", "VirtualProtect", "i:pzup", page, len(code), _EXECUTE_READ, previous)
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(page)


@functools.cache
def _run(code: bytes, leaf: int = 0, subleaf: int = 0) -> tuple[int, ...]:
    registers = (ctypes.c_uint32 * 4)(leaf, 0, subleaf, 0)
    _function(code)(registers)
    return tuple(registers)


def cpuinfo() -> str:
    leaves = _run(_CPUID)[_EAX]
    saved = _run(_XGETBV)[_EAX] if _run(_CPUID, 1)[_ECX] >> _OSXSAVE & 1 else 0
    flags = (
        name
        for name, (leaf, subleaf, register, bit, state) in _FEATURES.items()
        if leaf <= leaves
        and saved & state == state
        and _run(_CPUID, leaf, subleaf)[register] >> bit & 1
    )
    model = b"".join(struct.pack("<4I", *_run(_CPUID, leaf)) for leaf in _NAME_LEAVES)
    name = model.partition(b"\0")[0].decode(errors="replace").strip()
    return f"model name: {name}\nflags: {' '.join(flags)}"


def physical_cores() -> int:
    """Counts the records of cores, each of which gives its own size."""
    describe = api.function("kernel32", "GetLogicalProcessorInformationEx", "i:ipp")
    size = ctypes.c_uint32()
    describe(0, None, ctypes.byref(size))
    records = ctypes.create_string_buffer(size.value)
    cores = place = 0
    if describe(0, records, ctypes.byref(size)):
        while place < size.value:
            cores, place = cores + 1, place + struct.unpack_from("<4xI", records, place)[0]
    return cores
