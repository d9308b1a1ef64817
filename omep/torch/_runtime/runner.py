"""Calls one segment: finds its session, and lays tensors out on the way in and out."""

from __future__ import annotations

import functools
import time
import warnings
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from omep.errors import OmepError, OmepWarning
from omep.torch._export.partition import Port
from omep.torch._export.program import ProgramSegment
from omep.torch._metrics import GraphFacts, count_fallback
from omep.torch._runtime.sessions import Session, open_session, shared_session
from omep.torch._settings import Settings
from omep.torch._values import inverse


@dataclass
class _Frozen:
    """A session that holds one module's weights."""

    session: Session
    threads: int
    #: The inputs that it holds, their stamps at that time, and the inputs that it takes.
    held: list[int]
    stamps: list[tuple[int, int]]
    fed: list[int]
    calls: int = 0


class SegmentRunner:
    def __init__(
        self,
        segment: ProgramSegment,
        settings: Settings,
        facts: GraphFacts,
        weights: Collection[int],
    ) -> None:
        """``weights`` are the positions, among the whole graph's inputs, of those to freeze."""
        self._model = segment.model
        self._settings = settings
        self._facts = facts
        self._operators = segment.operators
        self._adapters = [
            (index, _adapter(port))
            for index, port in enumerate(segment.ports)
            if port != Port("tensor")
        ]
        self._reorders = [
            (index, inverse(order)) for index, order in enumerate(segment.output_orders) if order
        ]
        self._weights = [i for i, place in enumerate(segment.graph_inputs) if place in weights]
        #: By the identity of the weights: modules of one class share their compiled graph.
        self._frozen: dict[tuple[int, ...], _Frozen] = {}
        #: Sessions that hold no weights, by their number of threads.
        self._shared: dict[int, Session] = {}
        self._broken: str | None = None

    def as_function(self) -> Callable[..., Sequence[Tensor]]:
        """``run``, or a shorter way to the session if the tensors need no preparing."""
        if self._adapters or self._reorders or self._weights:
            return self.run
        sessions, threads = self._shared, torch.get_num_threads

        def run_segment(*args: Tensor) -> Sequence[Tensor]:
            try:
                return sessions[threads()].run(args)
            except Exception:
                pass  # There is no session yet, or the run failed: ``run`` deals with both.
            return self.run(*args)

        return run_segment

    def run(self, *args: Any) -> Sequence[Tensor]:
        if self._broken:
            return self._run_in_torch(args, self._broken)
        tensors = list(args)
        for index, adapt in self._adapters:
            tensors[index] = adapt(tensors[index])
        threads = torch.get_num_threads()
        try:
            if self._weights:
                frozen = self._frozen_session(args, tensors, threads)
                session, tensors = frozen.session, [tensors[index] for index in frozen.fed]
            else:
                session = self._shared.get(threads) or self._open(threads, {})
        except OmepError:
            raise
        except Exception as error:
            self._give_up(error)
            return self.run(*args)
        try:
            results = session.run(tensors)
        except Exception as error:
            reason = f"the run failed: {_first_line(error)}"
        else:
            for index, order in self._reorders:
                results[index] = results[index].permute(order)
            return results
        # A segment is pure. If the input is bad, torch now raises what it would in eager mode.
        repeated = self._run_in_torch(args, reason)
        warnings.warn(f"A graph ran in torch, as {reason}", OmepWarning, stacklevel=1)
        return repeated

    @functools.cached_property
    def _graph(self) -> fx.Graph:
        return self._operators.to_graph()

    def _run_in_torch(self, args: Sequence[Any], reason: str) -> Sequence[Tensor]:
        interpreter = fx.Interpreter(torch.nn.Module(), graph=self._graph)
        interpreter.extra_traceback = False
        results: Sequence[Tensor] = interpreter.run(*args)
        count_fallback(self._facts, "a whole segment", reason)
        return results

    def _give_up(self, error: Exception) -> None:
        if self._settings.options.on_error == "raise":
            raise error
        self._broken = f"its session could not be made: {_first_line(error)}"
        warnings.warn(f"A graph runs in torch, as {self._broken}", OmepWarning, stacklevel=2)

    def _frozen_session(
        self, args: Sequence[Any], tensors: Sequence[Tensor], threads: int
    ) -> _Frozen:
        key = tuple([id(args[index]) for index in self._weights])
        frozen = self._frozen.get(key)
        if frozen is None:
            held = self._weights
            for index in held:
                weakref.finalize(args[index], _forget, weakref.ref(self), key).atexit = False
        else:
            held, stamps = frozen.held, _stamps(args, frozen.held)
            if stamps == frozen.stamps and threads == frozen.threads:
                frozen.calls += 1
                return frozen
            if frozen.calls == 0:
                # What changes from one call to the next is state, and not worth packing.
                changes = zip(held, stamps, frozen.stamps, strict=True)
                held = [index for index, now, then in changes if now == then]
        session = self._open(threads, {self._model.inputs[index]: tensors[index] for index in held})
        fed = sorted(set(range(len(args))) - set(held))
        frozen = self._frozen[key] = _Frozen(session, threads, held, _stamps(args, held), fed)
        return frozen

    def _open(self, threads: int, constants: Mapping[str, Tensor]) -> Session:
        start = time.perf_counter()
        content, settings = self._model.content, self._settings.session
        if constants:
            session = open_session(content, settings, threads, constants)
        else:
            session = self._shared[threads] = shared_session(content, settings, threads)
        self._facts.add_session(content, session.runner, session.report)
        self._facts.compile_seconds += time.perf_counter() - start
        return session


def _forget(runner: weakref.ref[SegmentRunner], key: tuple[int, ...]) -> None:
    if alive := runner():
        alive._frozen.pop(key, None)


def _stamps(args: Sequence[Tensor], indices: Sequence[int]) -> list[tuple[int, int]]:
    """What an assignment or an in-place write changes. Inference tensors count no writes."""
    tensors = [args[index] for index in indices]
    return [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors]


def _adapter(port: Port) -> Callable[[Any], Tensor]:
    if port.kind == "size":
        return lambda size: torch.empty(size, 0, dtype=torch.float32, device="cpu")
    if port.kind == "number":
        types = {bool: torch.bool, int: torch.int64, float: torch.float32}
        return lambda number: torch.tensor(number, dtype=types.get(type(number)), device="cpu")
    return lambda tensor: tensor.permute(port.order)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]
