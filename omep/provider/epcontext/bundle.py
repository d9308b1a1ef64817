"""The native code inside a compiled model. docs/deployment.md describes the format.

Users keep these files: every later release must read what any earlier one wrote.
"""

from __future__ import annotations

import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from omep.errors import CompiledModelError
from omep.graph.model import Array
from omep.hashing import digest
from omep.native.platform.mappings import mapping_of

FORMAT = 1
_INDEX = "index.json"
_PIECE_BYTES = 16 << 20
#: What damaged or truncated bytes can raise on their way through zipfile and json.
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, KeyError, TypeError, ValueError)


def weight_checksum(weight: Array) -> str:
    """A weight in a file is read in pieces, so that it never takes much memory."""
    data, mapping = np.ascontiguousarray(weight).reshape(-1).view(np.uint8), mapping_of(weight)
    hasher = xxhash.xxh3_64()
    for start in range(0, data.size, _PIECE_BYTES):
        hasher.update(data[start : start + _PIECE_BYTES].data)
        if mapping:
            mapping.release_pages()
    return hasher.hexdigest()


@dataclass
class Bundle:
    #: By the EPContext node's ``partition_name``.
    regions: dict[str, Any] = field(default_factory=dict)
    #: By their digests.
    files: dict[str, bytes] = field(default_factory=dict)

    def add_file(self, data: bytes) -> str:
        self.files[digest(data)] = data
        return digest(data)

    def to_bytes(self) -> bytes:
        index = json.dumps({"format": FORMAT, "regions": self.regions}, indent=1).encode()
        output = io.BytesIO()
        with zipfile.ZipFile(output, "w") as archive:
            for name, data in {_INDEX: index, **self.files}.items():
                archive.writestr(zipfile.ZipInfo(name), data)  # undated, so that builds repeat
        return output.getvalue()


class BundleReader:
    """Reads only the files that are asked for, so code for other CPUs costs nothing."""

    def __init__(self, data: bytes) -> None:
        self._archive = zipfile.ZipFile(io.BytesIO(data))
        index = json.loads(self._archive.read(_INDEX))
        if index["format"] > FORMAT:
            raise CompiledModelError(
                f"the compiled model has format {index['format']}, and this omep reads formats "
                f"up to {FORMAT}: upgrade omep"
            )
        self.regions: Mapping[str, Any] = index["regions"]

    def file(self, name: str) -> bytes:
        return self._archive.read(name)
