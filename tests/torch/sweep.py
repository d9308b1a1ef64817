"""Runs torch's own OpInfo and ModuleInfo cases through the backend, beside eager mode."""

import copy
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
EXTREMES = {
    torch.float32: [torch.nan, torch.inf, -torch.inf, 0.0, 200.0, -200.0],
    torch.int64: [2**55 + 1, -(2**55) - 3, 0, 2**31 + 1, -(2**32) + 5],
}


@dataclass(frozen=True)
class Outcome:
    #: ``compiled``, ``onnxruntime``, ``torch``, ``mixed``: it agreed with eager, and ran there.
    #: ``wrong``: it did not. ``skipped``: it has no samples, or fails in torch's own tracing.
    verdict: str
    samples: int = 0
    detail: str = ""


def operators(dtype):
    return {
        info.full_name: info
        for info in op_db
        if info.supports_dtype(dtype, "cpu") and info.name not in UNDEFINED
    }


def modules():
    return {info.name: info for info in module_db if not info.is_lazy}


def check_operator(info, dtype, options, most_samples, seed=0, dynamic=False, extremes=False):
    gradients = dtype.is_floating_point and info.supports_autograd and not extremes
    gradients = gradients and dtype in info.supported_backward_dtypes("cpu")
    samples = _pick(info.sample_inputs("cpu", dtype, requires_grad=gradients), most_samples, seed)
    if extremes and info.name.startswith("linalg."):
        return Outcome("skipped", detail="LAPACK can crash on NaN")
    if extremes:
        for sample in samples:
            sample.input = pytree.tree_map_only(torch.Tensor, _with_extremes, sample.input)
    calls = [(info.op, (sample.input, *sample.args), sample.kwargs) for sample in samples]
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


def _with_extremes(tensor):
    """NaN, infinities and zero, or integers too long for a float, in a few places."""
    if tensor.layout != torch.strided or tensor.dtype not in EXTREMES:
        return tensor
    flat, values = tensor.flatten().clone(), EXTREMES[tensor.dtype]
    places = random.Random(0).sample(range(len(flat)), min(len(flat), len(values)))
    flat[places] = torch.tensor(values[: len(places)], dtype=tensor.dtype)
    return flat.view(tensor.shape)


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
    tolerance = {} if exact else {"rtol": 1e-4, "atol": 1e-5 * scale}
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
