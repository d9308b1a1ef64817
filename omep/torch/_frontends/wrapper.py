"""Compiles a module with no ``torch.compile``: one trace for each signature of its inputs."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.source import LocalSource
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from omep.errors import OmepError, OmepWarning
from omep.hashing import digest
from omep.torch._dynamo.aot import compile_traceable
from omep.torch._dynamo.backend import FORWARD_MODE
from omep.torch._frontends.nests import Skeleton, extract_tensors
from omep.torch._metrics import GraphFacts, count_call
from omep.torch._settings import parse_settings

#: Past this many traces, something differs at every call, and tracing again would not pay.
_MOST_TRACES = 64


@dataclass
class _Trace:
    run: Callable[..., Sequence[Tensor]]
    #: Whether the trace holds for these argument tensors.
    fits: Callable[[Sequence[Tensor]], bool]
    results: Skeleton


@dataclass
class _Signature:
    """Calls that differ in nothing but the sizes and strides of their tensors."""

    #: Each size so far; ``None`` once it has changed.
    sizes: list[list[int | None]]
    traces: list[_Trace] = field(default_factory=list)
    #: Why such calls cannot be traced.
    failure: str | None = None


class ONNXMLIRTorch(nn.Module):  # type: ignore[misc]
    """Runs ``module`` on omep. ``options``, or keywords, are those of the backend."""

    def __init__(
        self, module: nn.Module, options: Mapping[str, Any] | None = None, **keywords: Any
    ) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise TypeError(f"ONNXMLIRTorch wraps a torch.nn.Module, not {type(module).__name__}.")
        self.module = module
        self.training = module.training
        self._options = {**(options or {}), **keywords}
        self._settings = parse_settings(self._options)
        self._signatures: dict[Hashable, _Signature] = {}
        self._failures: dict[str, GraphFacts] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Traces are closures; a copy makes its own, from the cache."""
        return {**super().__getstate__(), "_signatures": {}, "_failures": {}}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if forward_ad._current_level >= 0:
            return self._run_eagerly(FORWARD_MODE, args, kwargs)
        try:
            arguments, tensors = extract_tensors((args, kwargs))
        except TypeError as error:
            return self._run_eagerly(str(error), args, kwargs)
        with _tracing_lock:
            state, facts = _read_state(self.module)
            key = (
                arguments,
                facts,
                tuple([(t.dtype, t.device, t.layout, t.dim(), t.requires_grad) for t in tensors]),
                _sharing([*state.values(), *tensors]),
                torch.is_grad_enabled(),
                torch.is_inference_mode_enabled(),
                torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
                torch.get_default_dtype(),
            )
            trace = self._find_trace(key, state, arguments, tensors)
        if isinstance(trace, str):
            return self._run_eagerly(trace, args, kwargs)
        return trace.results.fill(trace.run(*state.values(), *tensors))

    def _find_trace(
        self, key: Hashable, state: dict[str, Tensor], arguments: Skeleton, tensors: list[Tensor]
    ) -> _Trace | str:
        """A trace that fits the call, or the reason that there is none."""
        signature = self._signatures.get(key)
        for trace in signature.traces if signature else ():
            if trace.fits(tensors):
                return trace
        if signature and signature.failure:
            return signature.failure
        if sum(max(len(known.traces), 1) for known in self._signatures.values()) >= _MOST_TRACES:
            return f"it has been called in more than {_MOST_TRACES} different ways"
        signature = self._signatures.setdefault(key, _Signature([list(t.shape) for t in tensors]))
        signature.sizes = [
            [old if old == new else None for old, new in zip(sizes, tensor.shape, strict=True)]
            for sizes, tensor in zip(signature.sizes, tensors, strict=True)
        ]
        try:
            trace = self._trace(state, arguments, tensors, signature.sizes)
        except OmepError:
            raise
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0][:200]
            signature.failure = f"it cannot be traced: {type(error).__name__}: {first_line}"
            return signature.failure
        signature.traces.append(trace)
        return trace

    def _trace(
        self,
        state: dict[str, Tensor],
        arguments: Skeleton,
        tensors: list[Tensor],
        sizes: list[list[int | None]],
    ) -> _Trace:
        start = time.perf_counter()
        shapes = ShapeEnv(duck_shape=False)
        mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
        fake_state = [mode.from_tensor(tensor, static_shapes=True) for tensor in state.values()]
        fakes = [
            _fake(mode, tensor, f"t{index}", sizes[index]) for index, tensor in enumerate(tensors)
        ]
        flat = _Flattened(self.module, list(state), arguments)
        # Libraries skip their look at a tensor's values while ``torch.compiler.is_compiling()``.
        compiling = torch.compiler._compile_session_context()
        with tracing(TracingContext(mode)), compiling, _state_restored(self.module):
            compiled = compile_traceable(
                flat, fake_state + fakes, self._settings, range(len(state))
            )
        guards = shapes.produce_guards_expression(fakes, ignore_static=False)
        compiled.count_compile_time(time.perf_counter() - start)
        run = compiled.run
        if not guards:
            return _Trace(run, lambda _: True, flat.results)
        code = compile(guards, "<guards>", "eval")
        return _Trace(run, functools.partial(shapes.evaluate_guards_expression, code), flat.results)

    def _run_eagerly(self, reason: str, args: Any, kwargs: Any) -> Any:
        name = type(self.module).__name__
        start = time.perf_counter()
        # First, so that bad input raises the module's own error, and no warning.
        results = self.module(*args, **kwargs)
        seconds = time.perf_counter() - start
        if self._settings.options.on_error == "raise":
            raise OmepError(f"{name} cannot be compiled, as {reason}")
        if reason not in self._failures:
            folder, fallback = self._settings.options.cache_dir, Counter([(name, reason)])
            facts = GraphFacts(digest(name, reason), "eager", "none", folder, 0, fallback)
            self._failures[reason] = facts
            warnings.warn(f"{name} runs in torch, as {reason}", OmepWarning, stacklevel=2)
        count_call(self._failures[reason], seconds, hit=False)
        return results


#: Tracing swaps the module's tensors for fakes, which no other call may see.
_tracing_lock = threading.RLock()


class _Flattened(nn.Module):  # type: ignore[misc]
    """The module as a function from tensors, its own first, to tensors."""

    results: Skeleton

    def __init__(self, module: nn.Module, names: list[str], arguments: Skeleton) -> None:
        super().__init__()
        # Not a submodule, whose parameters AOT autograd would pass a second time.
        self._call = functools.partial(torch.func.functional_call, module, tie_weights=False)
        self._names = names
        self._arguments = arguments

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        given = tensors[len(self._names) :]
        state = dict(zip(self._names, tensors, strict=False))
        args, kwargs = self._arguments.fill(given)
        before = extract_tensors((args, kwargs))
        results = self._call(state, args, kwargs)
        after = extract_tensors((args, kwargs))
        if before[0] != after[0] or not _same(before[1], after[1]):
            raise RuntimeError("forward changes an object that it was passed")
        if not _same(list(state.values()), tensors[: len(state)]):
            raise RuntimeError("forward assigns to one of the module's tensors")
        self.results, flat = extract_tensors(results)
        return flat


def _same(left: Sequence[Any], right: Sequence[Any]) -> bool:
    return list(map(id, left)) == list(map(id, right))


def _fake(mode: FakeTensorMode, tensor: Tensor, name: str, sizes: list[int | None]) -> Tensor:
    dynamic = [DimDynamic.DYNAMIC if size is None else DimDynamic.STATIC for size in sizes]
    context = StatelessSymbolicContext(dynamic_sizes=dynamic)
    return mode.from_tensor(tensor, source=LocalSource(name), symbolic_context=context)


def _read_state(root: nn.Module) -> tuple[dict[str, Tensor], Hashable]:
    """The module's tensors by name, and all else about it that a trace depends on."""
    state, facts = {}, []
    for prefix, module in root.named_modules():
        facts.append((id(module), *module._forward_hooks, *module._forward_pre_hooks))
        for group in (module._parameters, module._buffers, vars(module)):
            for name, value in group.items():
                if type(value) in (bool, int, float, str):
                    facts.append((name, value))
                elif type(value) is not dict and isinstance(value, Tensor):
                    state[f"{prefix}.{name}" if prefix else name] = value
                    facts.append((name, value.dtype, value.shape, value.stride()))
                    facts.append((value.requires_grad, value.is_cpu))
    return state, tuple(facts)


def _sharing(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """Which tensors are the same one, or share memory, and how: a write to one shows in both."""
    first: dict[int, int] = {}
    shared = []
    for index, tensor in enumerate(tensors):
        if tensor.layout == torch.strided:
            owner = first.setdefault(tensor.untyped_storage()._cdata, index)
            if owner != index:
                offsets = tensor.storage_offset(), tensors[owner].storage_offset()
                shared.append((index, owner, tensor is tensors[owner], offsets))
    return tuple(shared)


@contextlib.contextmanager
def _state_restored(root: nn.Module) -> Iterator[None]:
    """Undo, and refuse, a trace that sets attributes: compiled calls would not repeat that."""
    saved = [(module, dict(vars(module))) for module in root.modules()]
    try:
        yield
        for module, attributes in saved:
            for name, value in vars(module).items():
                known = attributes.get(name, attributes)
                if value is not known and not (type(value) is list and _same(value, known)):
                    raise RuntimeError(f"forward sets the attribute {name!r}")
    finally:
        for module, attributes in saved:
            vars(module).clear()
            vars(module).update(attributes)
