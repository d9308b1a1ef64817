"""Writes the native code inside a compiled model. docs/deployment.md describes the format.

Its one reader is C, in shim/format.
"""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from omep.graph.model import Array
from omep.hashing import digest
from omep.native.cpu import Cpu
from omep.native.platform.mappings import mapping_of
from omep.provider.abi import REGION_ABI_VERSION

_INDEX = "index.json"
_PIECE_BYTES = 16 << 20


def format_for(cpus: Iterable[Cpu]) -> int:
    """A reader of format 1 takes all code to be for Linux, so it must refuse any other."""
    return 1 if all(cpu.system == "linux" for cpu in cpus) else 2


def compatibility_of(cpus: Sequence[Cpu]) -> str:
    """What ONNX Runtime keeps in the model's metadata, for the provider to judge."""
    code = ",".join(f"{cpu.system}-{cpu.identity}" for cpu in cpus)
    return f"format={format_for(cpus)};abi={REGION_ABI_VERSION};code={code}"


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
    format: int
    #: By the EPContext node's ``partition_name``.
    regions: dict[str, Any] = field(default_factory=dict)
    #: By their digests.
    files: dict[str, bytes] = field(default_factory=dict)

    def add_file(self, data: bytes) -> str:
        self.files[digest(data)] = data
        return digest(data)

    def to_bytes(self) -> bytes:
        index = json.dumps({"format": self.format, "regions": self.regions}, indent=1).encode()
        output = io.BytesIO()
        with zipfile.ZipFile(output, "w") as archive:
            for name, data in {_INDEX: index, **self.files}.items():
                archive.writestr(zipfile.ZipInfo(name), data)  # undated, so that builds repeat
        return output.getvalue()
