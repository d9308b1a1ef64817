"""The ``verify`` option: a region's first runs are compared with ONNX Runtime's."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import numpy as np
import onnxruntime

from omep.comparison import default_tolerance
from omep.compilers.interface import HostCall
from omep.errors import OmepWarning
from omep.graph.links import bodies
from omep.graph.model import Array, DType, Graph
from omep.provider.host_calls import Call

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
_FLOAT16_TOLERANCE = 1e-2
#: Below this, an output is the rounding error of terms that cancel.
_NOISE = 1e-6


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


def tolerance_for(region: Graph, precision: str) -> float:
    """As a share of an output's largest value."""
    tolerance = default_tolerance((node.op_type for node in region.nodes), precision)
    halves = any(known.dtype == DType.FLOAT16 for known in region.types.values())
    return max(tolerance, _FLOAT16_TOLERANCE) if halves else tolerance


def disagreement(
    actual: Sequence[Array], expected: Sequence[Array], tolerance: float
) -> str | None:
    """How the first output that is wrong differs, or ``None``."""
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if words := _difference(got, wanted, tolerance):
            return f"output {index} {words}"
    return None


def _difference(got: Array, wanted: Array, tolerance: float) -> str | None:
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"is {got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
    # Bytes are quantised values where the tolerance allows for a rounding that falls the other way.
    rounded = wanted.dtype in (np.int8, np.uint8) and tolerance > _FLOAT16_TOLERANCE
    if wanted.dtype.kind != "f" and not rounded:
        wrong = np.count_nonzero(got != wanted)
        return f"differs in {wrong} of {wanted.size} elements" if wrong else None
    finite = np.isfinite(wanted)
    if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
        return "has NaN or infinity in other places"
    exact = wanted[finite].astype(np.float64)
    error = np.abs(got[finite] - exact).max(initial=0)
    # A mask of the lowest float would hide any error in the values beside it.
    largest = np.abs(exact).max(initial=0, where=np.abs(exact) < 1e30)
    allowed = tolerance * np.maximum(largest, np.abs(exact)) + _NOISE
    if np.all(np.abs(got[finite] - exact) <= allowed):
        return None
    return f"is off by {error:.3g}, where its largest value is {largest:.3g}"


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


def _reference_session(graph: Graph, threads: int) -> Any:
    from omep.graph.onnx_io import to_model

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.log_severity_level = 4
    # Idle threads that spin would fight the session's own for the cores.
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    model = to_model(graph).SerializeToString()
    return onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"])


class Verifier:
    """A region's host call, until it has agreed often enough; for good, once it disagrees."""

    def __init__(
        self,
        graph: Graph,
        host_call: HostCall | None,
        *,
        runs: int,
        precision: str,
        threads: int,
        on_pass: Callable[[], None],
        on_mismatch: Callable[[str], None],
    ) -> None:
        self._reference = _reference_session(graph, threads)
        self._inputs = graph.inputs
        first = graph.nodes[0]
        self._label = (
            f"the region that starts at {first.op_type} {first.name or first.outputs[0]!r}"
        )
        self._host_call, self._tolerance = host_call, tolerance_for(graph, precision)
        self._on_pass, self._on_mismatch = on_pass, on_mismatch
        self._runs_left = runs
        self._disagreed = False
        self._lock = threading.Lock()
        observer = _observer.get()
        self._observe = (
            functools.partial(observer, _with_own_constants(graph)) if observer else None
        )

    def __call__(self, call: Call) -> Sequence[Array]:
        reference = self._reference
        if reference is None:
            return self._host_call(call.inputs) if self._host_call else call.run_compiled()
        # Input that ONNX Runtime rejects raises here, and counts for nothing.
        expected: list[Array] = reference.run(
            None, dict(zip(self._inputs, call.inputs, strict=True))
        )
        if self._disagreed:
            return expected
        try:
            actual = self._host_call(call.inputs) if self._host_call else call.run_compiled()
            words = disagreement(actual, expected, self._tolerance)
        except MemoryError:
            raise
        except Exception as error:
            words = f"it failed: {error}"
        if self._observe:
            self._observe(
                {n: a.copy() for n, a in zip(self._inputs, call.inputs, strict=True)}, words
            )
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
