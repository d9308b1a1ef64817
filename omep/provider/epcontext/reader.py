"""Opens the EPContext nodes of a model that was compiled ahead. No compiler runs.

The shim reads and checks them, in shim/format/reader.c, whose structs these are.
"""

from __future__ import annotations

import ctypes
import json
from collections.abc import Mapping, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from omep.errors import CompiledModelError
from omep.graph.model import Array, DType, Graph, Node
from omep.hashing import digest
from omep.native.cache import open_cache
from omep.native.cpu import host_cpu
from omep.native.loader import load_library
from omep.native.platform.mappings import mapping_of
from omep.options import Options
from omep.provider import abi
from omep.provider.claims import ports
from omep.report import NodeReport, RegionReport


class _ByteRange(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t))

    @classmethod
    def over(cls, data: Array) -> _ByteRange:
        return cls(data.ctypes.data, data.nbytes)

    def view(self) -> memoryview:
        return abi.view_memory(self.data, self.size)


class _NodeValue(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("type", c_int64),
        ("is_constant", c_bool),
        ("shape", POINTER(c_int64)),
        ("rank", c_size_t),
        ("bytes", _ByteRange),
        ("file", _ByteRange),
    )


class _ContextNode(ctypes.Structure):
    _fields_ = (
        ("is_embedded", c_bool),
        ("context", _ByteRange),
        ("partition", _ByteRange),
        ("inputs", POINTER(_NodeValue)),
        ("outputs", POINTER(_NodeValue)),
        ("input_count", c_size_t),
        ("output_count", c_size_t),
    )


class _StoredFile(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("bytes", _ByteRange))


class _StoredRegion(ctypes.Structure):
    _fields_ = (
        ("input_count", c_size_t),
        ("weights", POINTER(c_size_t)),
        ("weight_count", c_size_t),
        ("files", POINTER(_StoredFile)),
        ("file_count", c_size_t),
        ("library", c_size_t),
        ("cpu", c_char_p),
        ("compiler", c_char_p),
        ("nodes", _ByteRange),
        ("details", _ByteRange),
    )


@dataclass(frozen=True)
class StoredRegion:
    inputs: Sequence[tuple[str, DType]]
    outputs: Sequence[tuple[str, DType]]
    library: ctypes.CDLL
    weights: Sequence[Array]
    report: RegionReport


class ContextReader:
    def __init__(
        self, shim: ctypes.CDLL, config: Mapping[str, str], options: Options, model_path: str
    ) -> None:
        self._shim, self._options = shim, options
        path = model_path or config.get("ep.context_file_path", "")
        self._texts = abi.encode(path), host_cpu().identity.encode()
        self._address = shim.omep_new_reader(options.trust_compiled_model, *self._texts)
        if not self._address:
            raise MemoryError

    def close(self) -> None:
        self._shim.omep_free_reader(self._address)

    def open(self, graph: Graph, node: Node) -> StoredRegion:
        given, why = _describe(graph, node), c_char_p()
        address = self._shim.omep_read_node(self._address, ctypes.byref(given), ctypes.byref(why))
        if not address:
            raise CompiledModelError(abi.decode(why.value or b""))
        stored = _StoredRegion.from_address(address)
        return StoredRegion(
            ports(graph, node.inputs[: stored.input_count]),
            ports(graph, node.outputs),
            self._load(stored),
            [graph.constants[node.inputs[i]] for i in stored.weights[: stored.weight_count]],
            _report(stored),
        )

    def _load(self, stored: _StoredRegion) -> ctypes.CDLL:
        files = stored.files[: stored.file_count]
        contents = {abi.decode(file.name): bytes(file.bytes.view()) for file in files}

        def unpack(folder: Path) -> None:
            for name, data in contents.items():
                (folder / name).write_bytes(data)

        key = digest(*contents, *contents.values())
        with open_cache(self._options.cache_dir).entry("unpacked", key, unpack) as entry:
            return load_library(entry.folder / abi.decode(files[stored.library].name))


def _describe(graph: Graph, node: Node) -> _ContextNode:
    """It points into the graph, and keeps the rest alive itself."""
    inputs, outputs = (
        abi.array_of(_NodeValue, [_value(graph, name) for name in names])
        for names in (node.inputs, node.outputs)
    )
    context, partition = (
        _ByteRange.over(np.frombuffer(node.attributes.get(name) or b"", np.uint8))
        for name in ("ep_cache_context", "partition_name")
    )
    embedded = bool(node.attributes.get("embed_mode", 1))
    return _ContextNode(embedded, context, partition, inputs, outputs, len(inputs), len(outputs))


def _value(graph: Graph, name: str) -> _NodeValue:
    known = graph.types.get(name)
    value = _NodeValue(abi.encode(name), known.dtype if known else 0)
    if (weight := graph.constants.get(name)) is not None:
        value.is_constant, value.bytes = True, _ByteRange.over(weight)
        value.shape, value.rank = abi.array_of(c_int64, weight.shape), weight.ndim
        if mapping := mapping_of(weight):
            value.file = _ByteRange(mapping.address, mapping.size)
    return value


def _report(stored: _StoredRegion) -> RegionReport:
    nodes, details = (
        json.loads(abi.decode(part.view())) for part in (stored.nodes, stored.details)
    )
    details["compiled_ahead_for"] = abi.decode(stored.cpu)
    listed = tuple(NodeReport(name, op_type) for name, op_type in nodes)
    return RegionReport(abi.decode(stored.compiler), listed, 0.0, cache_hit=True, details=details)
