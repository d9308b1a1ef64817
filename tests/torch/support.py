"""Compiles with fallback forbidden, and checks where each graph ran."""

import contextlib

import torch

import omep.torch

STRICT = {"placement": "all", "on_error": "raise"}
#: For tests of the bridge alone, which need not wait for a compiler.
STOCK_ORT = {"providers": ["CPUExecutionProvider"], "on_error": "raise"}


def compile_strictly(model, options=(), **how):
    return torch.compile(model, backend="omep", options={**STRICT, **dict(options)}, **how)


@contextlib.contextmanager
def compiled_code_runs(in_torch=(), graphs=None):
    """Every graph that computes must run compiled code, and only ``in_torch`` may fall back."""
    with omep.torch.explain_context() as metrics:
        yield metrics
    ran = metrics.data["graphs"]
    working = [graph for graph in ran if graph["segments"]]
    assert working, str(metrics)
    assert all("embedded" in graph["run_by"] for graph in working), str(metrics)
    assert fallen_back(metrics) == set(in_torch), str(metrics)
    assert graphs in (None, len(ran)), str(metrics)


def fallen_back(metrics):
    """The short names of the operators that ran in torch."""
    names = [entry["operator"] for graph in metrics.data["graphs"] for entry in graph["fallbacks"]]
    return {name.split(".")[1] if "." in name else name for name in names}


def close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5, equal_nan=True)


def gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def small_network():
    return torch.nn.Sequential(torch.nn.Linear(20, 24), torch.nn.GELU(), torch.nn.Linear(24, 5))
