"""Lets ONNX Runtime's sessions load models with ATen nodes, and runs those nodes in torch."""

from __future__ import annotations

import json
import mmap
import threading
from collections.abc import Sequence
from pathlib import Path

from omep.compilers.interface import HostCall
from omep.graph.model import Array, Graph, Node
from omep.provider import host_nodes
from omep.session.patch import model_rewriters, patch_onnxruntime
from omep.torch._aten.calls import AtenCall
from omep.torch._aten.names import ATEN_DOMAIN, CARRIER_SOURCE, CARRIER_TYPE

_lock = threading.Lock()


def init_aten_op_executor() -> None:
    """From now on, sessions of this process run ``org.pytorch.aten::ATen`` nodes in torch."""
    with _lock:
        if _find_call not in host_nodes.finders:
            host_nodes.finders.append(_find_call)
            model_rewriters.append(_loadable)
    if error := patch_onnxruntime():
        raise error


def _loadable(path: str | None, content: bytes | None) -> bytes | None:
    """The model with its ATen nodes rewritten, if it has any. Other models are not parsed."""
    source = Path(path) if path else content
    if not source or not _mentions_aten(source):
        return None
    from omep.torch._aten.models import with_loadable_aten_nodes

    return with_loadable_aten_nodes(source)


def _mentions_aten(source: Path | bytes) -> bool:
    if isinstance(source, bytes):
        return ATEN_DOMAIN.encode() in source
    try:
        with (
            source.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            return data.find(ATEN_DOMAIN.encode()) >= 0
    except (OSError, ValueError):
        return False  # ONNX Runtime says what is wrong with the file.


def _find_call(graph: Graph, node: Node) -> HostCall | None:
    if node.op_type != CARRIER_TYPE or node.attributes.get("source") != CARRIER_SOURCE.encode():
        return None
    # A file may hold a carrier of its own making, so the operator is checked again here.
    call = AtenCall(*json.loads(bytes(node.attributes["notes"])))
    call.check_inputs([bool(name) for name in node.inputs])
    distinct = list(dict.fromkeys(filter(None, node.inputs)))
    places = [distinct.index(name) if name else None for name in node.inputs]
    wanted = [index for index, name in enumerate(node.outputs) if name]

    def run(inputs: Sequence[Array]) -> list[Array]:
        results = call([None if place is None else inputs[place] for place in places])
        return [results[index].numpy(force=True) for index in wanted]

    return run
