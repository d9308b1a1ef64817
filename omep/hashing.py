"""Keys and checksums."""

from __future__ import annotations

import functools
import hashlib
import io
import os
from pathlib import Path

import numpy as np
import xxhash

_ROOT = Path(__file__).parent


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


@functools.cache
def source_digest(*packages: str) -> str:
    """A key for every file in these folders of omep, at any depth; by default, in all of omep."""
    if len(packages) != 1:
        return digest(*map(source_digest, packages or ("",)))
    # A warm start asks for overlapping folders, and reads each file once.
    hasher = xxhash.xxh3_128()
    for entry in sorted(os.scandir(_ROOT / packages[0]), key=lambda entry: entry.name):
        if entry.name == "__pycache__":
            continue
        if entry.is_dir():
            data = source_digest(f"{packages[0]}/{entry.name}".lstrip("/")).encode()
        else:
            with io.FileIO(entry) as file:
                data = file.readall()
        hasher.update(b"%b:%d:%b" % (os.fsencode(entry.name), len(data), data))
    return hasher.hexdigest()
