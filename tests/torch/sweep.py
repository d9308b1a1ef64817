"""Runs torch's own OpInfo and ModuleInfo cases through the backend, beside eager mode."""

import copy
import itertools
import random
import warnings
from dataclasses import dataclass

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils import _pytree as pytree

import omep.torch

#: Their results are uninitialised memory.
UNDEFINED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "resize_",
    "resize_as_",
}
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
LONG_INPUT = 1_000_000
#: Splitting a long input may give more tensors than torch can trace in an hour.
MOST_RESULTS = 100


@dataclass(frozen=True)
class Outcome:
    #: ``compiled``, ``onnxruntime``, ``torch``, ``mixed``: it agreed with eager, and ran there.
    #: ``wrong``: it did not. ``skipped``: it has no samples, or fails in torch's own tracing.
    verdict: str
    samples: int = 0
    detail: str = ""


def operators(dtypes):
    return {
        info.full_name: info
        for info in op_db
        if info.name not in UNDEFINED and any(info.supports_dtype(d, "cpu") for d in dtypes)
    }


def modules():
    return {info.name: info for info in module_db if not info.is_lazy}


def check_operator(info, dtypes, options, most_samples, seed=0, dynamic=False, inputs=("plain",)):
    """``inputs`` are keys of ``INPUTS``. Each of them, for each type, gets its own samples."""
    if inputs != ("plain",) and info.name.startswith(("linalg.", "gcd", "lcm")):
        return Outcome("skipped", detail="eager mode can crash on NaN or the lowest integer")
    calls = []
    for turn, (dtype, kind) in enumerate(itertools.product(dtypes, inputs)):
        if not info.supports_dtype(dtype, "cpu"):
            continue
        gradients = dtype.is_floating_point and info.supports_autograd and kind == "plain"
        gradients = gradients and dtype in info.supported_backward_dtypes("cpu")
        samples = info.sample_inputs("cpu", dtype, requires_grad=gradients)
        if kind != "plain":
            samples = [s for s in samples if _largest(s.input) > 1]
        for sample in _pick(samples, most_samples, seed + turn):
            call = info.op, INPUTS[kind]((sample.input, *sample.args)), sample.kwargs
            if kind == "plain" or _is_traceable(call):
                calls.append(call)
    return _check(calls, options, dynamic)


def check_module(info, training, options, most_samples, seed=0, dynamic=False):
    torch.manual_seed(seed)
    samples = info.module_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=training, training=training
    )
    calls = []
    for sample in _pick((s for s in samples if s.forward_input), most_samples, seed):
        made, given = sample.constructor_input, sample.forward_input
        module = info.module_cls(*made.args, **made.kwargs).train(training)
        calls.append((module.requires_grad_(training), given.args, given.kwargs))
    return _check(calls, options, dynamic)


def _largest(nest):
    return max((x.numel() for x in pytree.tree_leaves(nest) if torch.is_tensor(x)), default=0)


def _is_traceable(call):
    """Whether it runs in eager mode, and gives few enough results."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return len(_observe(_call_all, [call])) <= MOST_RESULTS
        except Exception:
            return False


def _on_operands(change):
    """Changes the first argument, and the others that have its shape and type."""

    def apply(args):
        like = next(x for x in pytree.tree_leaves(args[0]) if torch.is_tensor(x))
        seeds = itertools.count()

        def visit(x):
            alike = (x.shape, x.dtype, x.layout) == (like.shape, like.dtype, torch.strided)
            return change(x, random.Random(next(seeds))) if alike and x.dim() else x

        return pytree.tree_map_only(torch.Tensor, visit, args)

    return apply


def _extreme_values(dtype):
    if dtype.is_floating_point:
        return [torch.nan, torch.inf, -torch.inf, 0.0, 200.0, -200.0]
    if dtype == torch.bool:
        return [True, False]
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return [low, high, high - 1, low + 1, high // 2 + 2, high // 256 + 2]


def _with_extremes(tensor, chance):
    """NaN, infinities and zero, or the ends of an integer type, in a few places."""
    flat, values = tensor.flatten().clone(), _extreme_values(tensor.dtype)
    places = chance.sample(range(len(flat)), min(len(flat), len(values)))
    flat[places] = torch.tensor(values[: len(places)], dtype=tensor.dtype)
    return flat.view(tensor.shape)


def _saturated(tensor, chance):
    """The lowest value in the first half, so that it fills whole rows and windows."""
    flat = tensor.flatten().clone()
    lowest = -torch.inf if tensor.is_floating_point() else _extreme_values(tensor.dtype)[0]
    flat[: (len(flat) + 1) // 2] = lowest
    return flat.view(tensor.shape)


def _strided(tensor, chance):
    """The same values, with the axes in reverse order, gaps between them, and an offset."""
    reverse = list(reversed(range(tensor.dim())))
    storage = tensor.new_zeros([2 * size + 1 for size in tensor.permute(reverse).shape])
    return storage[(slice(1, None, 2),) * tensor.dim()].permute(reverse).copy_(tensor)


def _long(tensor, chance):
    """A long first or last axis, of values so alike that rounding errors add up."""
    repeats = [1] * tensor.dim()
    repeats[-(tensor.numel() % 2)] = LONG_INPUT // max(tensor.numel(), 1)
    return (tensor.abs() if tensor.is_floating_point() else tensor).repeat(repeats)


INPUTS = {
    "plain": lambda args: args,
    "extremes": _on_operands(_with_extremes),
    "saturated": _on_operands(_saturated),
    "strided": _on_operands(_strided),
    "long": _on_operands(_long),
}


def _pick(samples, most, seed):
    samples = list(samples)
    return random.Random(seed).sample(samples, min(most, len(samples)))


def _call_all(calls):
    results = []
    for function, args, kwargs in calls:
        results.append(function(*args, **kwargs))
    return results


def _check(calls, options, dynamic):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            # oneDNN's answers at the extremes depend on the CPU: with AVX-512, gelu(inf) is NaN.
            with torch.backends.mkldnn.flags(enabled=False):
                want = _observe(_call_all, calls)
        except Exception as error:
            return Outcome("skipped", detail=f"eager mode raises {error!r:.200}")
        if not calls:
            return Outcome("skipped", detail="no samples")
        with omep.torch.explain_context() as metrics:
            fault = _fault(calls, want, backend="omep", options=options, dynamic=dynamic)
        if fault and _fault(calls, want, backend="aot_eager", dynamic=dynamic):
            return Outcome("skipped", detail=f"backend='aot_eager' fails too: {fault}")
    if fault:
        return Outcome("wrong", len(calls), fault)
    graphs = metrics.data["graphs"]
    reasons = {f"{f['operator']}: {f['reason']}" for g in graphs for f in g["fallbacks"]}
    if not any(graph["segments"] for graph in graphs):
        verdict = "torch"
    elif not any(graph["compiled_nodes"] for graph in graphs):
        verdict = "onnxruntime"
    else:
        verdict = "mixed" if reasons or any(g["left_on_ort"] for g in graphs) else "compiled"
    reasons |= {f"{f['operator']}: {f['reason']}" for g in graphs for f in g["left_on_ort"]}
    return Outcome(verdict, len(calls), "; ".join(sorted(reasons)))


def _fault(calls, want, **how):
    """All samples go through one function, so that they cost one compile."""
    torch._dynamo.reset()
    try:
        got = _observe(torch.compile(_call_all, **how), calls)
        assert len(got) == len(want)
        for index, (mine, eager) in enumerate(zip(got, want, strict=True)):
            _assert_close(mine, eager, index)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return None


def _assert_close(got, want, index):
    if not isinstance(want, torch.Tensor):
        assert got == want, f"value {index}: {got} != {want}"
        return
    if want.layout != torch.strided:
        got, want = got.to_dense(), want.to_dense()
    exact = not (want.is_floating_point() or want.is_complex())
    finite = want[want.isfinite()]
    scale = 1 if exact or not len(finite) else max(1.0, finite.abs().max().item())
    # Eager mode rounds each intermediate value of a half type, and compiled code does not.
    error = 1e-4 if exact else max(1e-4, 8 * torch.finfo(want.dtype).eps)
    tolerance = {} if exact else {"rtol": error, "atol": error / 10 * scale}
    torch.testing.assert_close(
        got, want, equal_nan=True, msg=lambda text: f"value {index}: {text}", **tolerance
    )


def _observe(function, calls):
    """The results, then the gradients, then every input and buffer as the call left it."""
    calls = pytree.tree_map_only((torch.Tensor, torch.nn.Module), _fresh, calls)
    inputs = []
    for leaf in pytree.tree_leaves(calls):
        if isinstance(leaf, torch.nn.Module):
            inputs += [*leaf.parameters(), *leaf.buffers()]
        elif isinstance(leaf, torch.Tensor):
            inputs.append(leaf)
    torch.manual_seed(0)
    results = pytree.tree_leaves(function(calls))
    ends = [r for r in results if isinstance(r, torch.Tensor) and r.requires_grad]
    gradients = []
    if ends:
        torch.manual_seed(1)
        weights = [torch.randn(end.shape, dtype=end.dtype) for end in ends]
        leaves = [tensor for tensor in inputs if tensor.requires_grad]
        gradients = torch.autograd.grad(ends, leaves, weights, materialize_grads=True)
    return [*results, *gradients, *inputs]


def _fresh(value):
    """A copy with the same strides and storage offset."""
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value)
    return copy.deepcopy(value.detach()).requires_grad_(value.requires_grad)
