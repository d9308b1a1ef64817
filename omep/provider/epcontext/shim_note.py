"""A compiled model's copy of the shim, in a form that is found without parsing the model."""

from __future__ import annotations

import base64
import mmap
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

_START = b"omep-shim:"
_NOTE = re.compile(_START + rb"(\w+):([\w+/=]+);")


@dataclass(frozen=True)
class ShimNote:
    identity: str
    packed: bytes

    @classmethod
    def of(cls, identity: str, library: bytes) -> ShimNote:
        return cls(identity, base64.b64encode(zlib.compress(library)))

    def to_bytes(self) -> bytes:
        return b"%b%b:%b;" % (_START, self.identity.encode(), self.packed)

    def library_for(self, identity: str) -> bytes | None:
        """``None`` if the note is another release's, or is damaged."""
        if identity != self.identity:
            return None
        try:
            return zlib.decompress(base64.b64decode(self.packed))
        except (ValueError, zlib.error):
            return None


def find_note(model: str | bytes) -> ShimNote | None:
    """In a model, or in the file at a path."""
    try:
        if isinstance(model, bytes):
            data: bytes | mmap.mmap = model
        else:
            with Path(model).open("rb") as file:
                data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError):
        return None
    note = _NOTE.match(data, max(data.find(_START), 0))
    return ShimNote(note[1].decode(), note[2]) if note else None
