"""The ``verify`` option: a region's first runs are compared with ONNX Runtime's."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import onnxruntime

from omep.comparison.measures import with_padded_rows
from omep.comparison.rounding import Referee
from omep.compilers.interface import RunHandler
from omep.errors import OmepWarning
from omep.graph.byte_layers import with_whole_pairs
from omep.graph.links import bodies
from omep.graph.model import Array, Graph
from omep.graph.onnx_io import to_model
from omep.provider.host_calls import RegionCall

RANDOM_OPS = frozenset(
    {
        "Bernoulli",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    }
)
#: The entries of a session's config that change what ORT computes.
_ARITHMETIC_KEYS = frozenset(
    {
        "session.x64quantprecision",
        "session.disable_quant_qdq",
        "session.qdqisint8allowed",
        "session.qdq_matmulnbits_accuracy_level",
    }
)

#: Takes a region, a copy of its inputs, and how it disagreed on them, if it did.
Observer = Callable[[Graph, dict[str, Array], str | None], None]
_observer: ContextVar[Observer | None] = ContextVar("omep_observer", default=None)


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Sessions made in the block tell the observer of each comparison, and never warn."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def is_random(graph: Graph) -> bool:
    return any(
        node.op_type in RANDOM_OPS
        or (node.op_type == "Dropout" and _may_be_training(graph, node.inputs[2:]))
        or any(map(is_random, bodies(node)))
        for node in graph.nodes
    )


def _may_be_training(graph: Graph, mode: Sequence[str]) -> bool:
    return any(name and (name not in graph.constants or graph.constants[name]) for name in mode)


def _with_own_constants(graph: Graph) -> Graph:
    """ONNX Runtime frees the originals once the session exists."""

    def copied(value: Any) -> Any:
        return _with_own_constants(value) if isinstance(value, Graph) else value

    nodes = tuple(
        replace(node, attributes={key: copied(value) for key, value in node.attributes.items()})
        for node in graph.nodes
    )
    return replace(graph, nodes=nodes, constants={n: a.copy() for n, a in graph.constants.items()})


def _reference_session(model: bytes, threads: int, config: Mapping[str, str]) -> Any:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.log_severity_level = 4
    # Idle threads that spin would fight the session's own for the cores.
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for key in _ARITHMETIC_KEYS & config.keys():
        settings.add_session_config_entry(key, config[key])
    return onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"])


class Verifier:
    """A region's host call, until it has agreed often enough; for good, once it disagrees."""

    def __init__(
        self,
        graph: Graph,
        host_call: RunHandler | None,
        *,
        runs: int,
        precision: str,
        zeroes_padding: bool,
        threads: int,
        config: Mapping[str, str],
        on_pass: Callable[[], None],
        on_mismatch: Callable[[str], None],
    ) -> None:
        model = to_model(with_whole_pairs(graph))
        session = _reference_session(model.SerializeToString(), threads, config)
        #: Dropped, with its copies of the weights, once the region is trusted.
        self._reference: tuple[Any, Referee] | None = session, Referee(model, precision)
        self._inputs, self._zeroes_padding = graph.inputs, zeroes_padding
        first = graph.nodes[0]
        self._label = (
            f"the region that starts at {first.op_type} {first.name or first.outputs[0]!r}"
        )
        self._run = host_call or RegionCall.run_compiled
        self._on_pass, self._on_mismatch = on_pass, on_mismatch
        self._runs_left = runs
        self._disagreed = False
        self._lock = threading.Lock()
        observer = _observer.get()
        self._observe = (
            functools.partial(observer, _with_own_constants(graph)) if observer else None
        )

    def __call__(self, call: RegionCall) -> Sequence[Array]:
        reference = self._reference
        if reference is None:
            return self._run(call)
        session, referee = reference
        feeds = dict(zip(self._inputs, call.inputs, strict=True))
        # Input that ONNX Runtime rejects raises here, and counts for nothing.
        expected: list[Array] = session.run(None, feeds)
        if self._disagreed:
            return expected
        try:
            actual = self._run(call)
            judged = with_padded_rows(actual, expected) if self._zeroes_padding else actual
            words = referee.disagreement(judged, expected, feeds)
        except MemoryError:
            raise
        except Exception as error:
            words = f"it failed: {error}"
        if self._observe:
            self._observe({name: array.copy() for name, array in feeds.items()}, words)
        elif words:
            self._retreat(words)
        if words:
            return expected
        self._count_a_pass()
        return actual

    def _count_a_pass(self) -> None:
        with self._lock:
            self._runs_left -= 1
            if self._runs_left == 0 and not self._disagreed:
                self._reference = None
                self._on_pass()

    def _retreat(self, words: str) -> None:
        with self._lock:
            first, self._disagreed = not self._disagreed, True
        if first:
            self._on_mismatch(f"verify found that it disagrees with ONNX Runtime: {words}")
            message = f"omep: {self._label} disagrees with ONNX Runtime, which runs it from now on"
            warnings.warn(f"{message}: {words}", OmepWarning, stacklevel=1)
