"""Keys and checksums."""

from __future__ import annotations

import hashlib
from pathlib import Path

import numpy as np
import xxhash


def digest(*parts: object) -> str:
    """A key for bytes, arrays, and values whose ``repr`` is the same in every process."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            content = xxhash.xxh3_128_hexdigest(
                np.ascontiguousarray(part).reshape(-1).view("u1").data
            )
            part = ("array", part.dtype.str, part.shape, content)
        data = part if isinstance(part, bytes) else repr(part).encode()
        hasher.update(b"%d:%b" % (len(data), data))
    return hasher.hexdigest()[:40]


def file_digest(path: Path) -> str:
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 18):
            hasher.update(block)
    return hasher.hexdigest()
