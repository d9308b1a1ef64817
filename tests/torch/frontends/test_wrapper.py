import copy
import dataclasses

import pytest
import torch
from torch import nn

from omep.errors import OmepError, OmepWarning
from omep.torch import ONNXMLIRTorch, explain_context, intercept_forward
from tests.torch.support import (
    STOCK_ORT,
    STRICT,
    close,
    compiled_code_runs,
    fallen_back,
    gradients,
    small_network,
)


@dataclasses.dataclass
class Pair:
    low: torch.Tensor
    high: torch.Tensor


class Flexible(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.offset = torch.ones(4)
        self.gain = 2.0

    def forward(self, x, extras=None, *, mode="add"):
        y = self.layer(x) * self.gain + self.offset
        if extras:
            y = y + extras["bias"][0] if mode == "add" else y * extras["bias"][0]
        return {"y": y, "more": [Pair(y - 1, y + 1), None, mode, len(x)]}


def assert_same_nest(got, want):
    close(got["y"], want["y"])
    close(vars(got["more"][0]), vars(want["more"][0]))
    assert got["more"][1:] == want["more"][1:]


@torch.no_grad()
def test_keywords_python_arguments_and_nested_results():
    module, x, extras = Flexible(), torch.randn(3, 4), {"bias": [torch.randn(4)]}
    wrapped = ONNXMLIRTorch(module, **STRICT)
    calls = [((x,), {}), ((x, extras), {"mode": "mul"}), ((), {"extras": extras, "x": x})]
    with compiled_code_runs(graphs=3) as metrics:
        for args, kwargs in calls * 2:
            assert_same_nest(wrapped(*args, **kwargs), module(*args, **kwargs))
    assert metrics.data["summary"]["total_inference_calls"] == 6


@torch.no_grad()
def test_changes_to_the_module_show_at_once():
    module, x = Flexible(), torch.randn(3, 4)
    wrapped = ONNXMLIRTorch(module, STOCK_ORT)
    for change in (
        lambda: None,
        lambda: module.layer.weight.mul_(2),
        lambda: module.offset.add_(1),
        lambda: setattr(module, "gain", 5.0),
        lambda: setattr(module, "layer", nn.Tanh()),
        lambda: module.layer.register_forward_hook(lambda layer, args, result: -result),
    ):
        change()
        assert_same_nest(wrapped(x), module(x))


@torch.no_grad()
def test_a_size_that_changes_turns_dynamic():
    module = small_network()
    wrapped = ONNXMLIRTorch(module, STRICT)
    with compiled_code_runs(graphs=2):
        for rows in (4, 6, 9, 31, 4):
            x = torch.randn(rows, 20)
            close(wrapped(x), module(x))
    for x in (torch.randn(1, 20), torch.randn(0, 20), torch.randn(20, 5).t()):
        close(wrapped(x), module(x))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        wrapped(torch.randn(4, 21))


def test_a_branch_on_a_dynamic_size_is_guarded():
    class Branch(nn.Module):
        def forward(self, x):
            return x * len(x) if x.shape[0] > 5 else x - x.shape[0]

    wrapped = ONNXMLIRTorch(Branch(), STOCK_ORT)
    for size in (2, 3, 4, 8, 9, 5):
        close(wrapped(torch.ones(size)), Branch()(torch.ones(size)))


def test_it_trains_and_updates_buffers():
    eager = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh())
    module = copy.deepcopy(eager)
    wrapped = ONNXMLIRTorch(module, STRICT)
    with compiled_code_runs():
        for x in torch.randn(2, 6, 4):
            wrapped(x).square().sum().backward()
            eager(x).square().sum().backward()
        close(wrapped.eval()(x), eager.eval()(x))
    close(gradients(module), gradients(eager))
    close(module.state_dict(), eager.state_dict())


def test_arguments_that_share_memory():
    class Bump(nn.Module):
        def forward(self, a, b):
            return a.add_(1) + b

    wrapped = ONNXMLIRTorch(Bump(), STOCK_ORT)
    assert wrapped(torch.zeros(2), torch.zeros(2)).tolist() == [1, 1]
    x = torch.zeros(2)
    assert wrapped(x, x).tolist() == [2, 2]
    assert x.tolist() == [1, 1]


class LooksAtData(nn.Module):
    def forward(self, x, log):
        return x + 1 if x.sum() > 0 else x - 1


class Appends(nn.Module):
    def forward(self, x, log):
        log.append(x)
        return x * len(log)


class Counts(nn.Module):
    calls = 0

    def forward(self, x, log):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize("kind", [LooksAtData, Appends, Counts])
def test_what_cannot_be_traced_runs_in_torch_and_is_counted(kind):
    wrapped, eager, logs = ONNXMLIRTorch(kind()), kind(), ([], [])
    with explain_context() as metrics, pytest.warns(OmepWarning, match="cannot be traced"):
        for x in (torch.ones(2), -torch.ones(2)):
            close(wrapped(x, logs[0]), eager(x, logs[1]))
    assert fallen_back(metrics) == {kind.__name__}
    assert metrics.data["summary"]["eager_fallbacks"] == 2
    with pytest.raises(OmepError, match="cannot be compiled"):
        ONNXMLIRTorch(kind(), on_error="raise")(x, [])


@torch.no_grad()
def test_a_copy_has_weights_of_its_own():
    wrapped, x = ONNXMLIRTorch(small_network(), STRICT, freeze=True), torch.randn(4, 20)
    with compiled_code_runs():
        before = wrapped(x)
        twin = copy.deepcopy(wrapped)
        twin.module[2].bias.add_(1)
        close((wrapped(x), twin(x)), (before, before + 1))


def test_intercept_forward_prints_each_call_and_runs_the_original(capsys):
    module, x = Flexible(), torch.randn(3, 4)
    with intercept_forward(module):
        got = module(x, {"bias": [torch.ones(4).long()]}, mode="mul")
    assert_same_nest(got, module(x, {"bias": [torch.ones(4)]}, mode="mul"))
    assert capsys.readouterr().out == (
        "Flexible.forward(float32[3, 4], {'bias': [int64[4]]}, mode='mul')\n"
    )
