"""The import library that DLLs are linked with, made from ``imports.txt`` on any system.

It is an archive of the PE format's short import records. ``zig dlltool`` makes the same, but would
start a process for each system library at each link.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from pathlib import Path

_AMD64 = 0x8664
_CODE_BY_NAME = 1 << 2
_MAGIC = b"!<arch>\n"


def _imports() -> Iterator[tuple[bytes, bytes]]:
    library = b""
    for line in Path(__file__).with_name("imports.txt").read_bytes().splitlines():
        if line.endswith(b":"):
            library = line[:-1]
        elif not line.startswith(b"#"):
            yield from ((name, library) for name in line.split())


def _member(name: bytes, data: bytes) -> bytes:
    header = b"%-16b%-12d%-6d%-6d%-8d%-10d`\n" % (name, 0, 0, 0, 0, len(data))
    return header + data + b"\n" * (len(data) % 2)


def _record(name: bytes, library: bytes) -> bytes:
    names = b"%b\0%b\0" % (name, library)
    header = struct.pack("<4H2I2H", 0, 0xFFFF, 0, _AMD64, 0, len(names), 0, _CODE_BY_NAME)
    return _member(library + b"/", header + names)


def import_library() -> bytes:
    imports = list(_imports())
    records = [_record(*one) for one in imports]
    # The index gives each record's place twice: for the function, and for the pointer to it.
    symbols = b"".join(b"%b\0__imp_%b\0" % (name, name) for name, _ in imports)
    count = 2 * len(records)
    place = len(_MAGIC + _member(b"/", bytes(4 + 4 * count) + symbols))
    index = struct.pack(">I", count)
    for record in records:
        index += struct.pack(">2I", place, place)
        place += len(record)
    return b"".join([_MAGIC, _member(b"/", index + symbols), *records])
