import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.torch.support import close, compile_strictly, compiled_code_runs, gradients


class LanguageModel(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.words = nn.Embedding(30, 16)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, dropout, "gelu", batch_first=True)
        self.head = nn.Linear(16, 30)

    def forward(self, ids):
        scores = self.head(self.block(self.words(ids)))
        return functional.cross_entropy(scores.flatten(0, 1), ids.roll(1, 1).flatten())


def train(model, call, batches):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5), []
    torch.manual_seed(1)
    for batch in batches:
        optimizer.zero_grad()
        losses.append(call(batch))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_twenty_steps_follow_eager_mode(dropout):
    eager = LanguageModel(dropout)
    model, batches = copy.deepcopy(eager), [torch.randint(30, (4, 9))] * 20
    in_torch = {"embedding_dense_backward", *(["bernoulli"] if dropout else [])}
    with compiled_code_runs(in_torch, graphs=2) as metrics:
        losses = train(model, compile_strictly(model), batches)
    assert [graph["segments"] for graph in metrics.data["graphs"]] == [1, 1]
    close(losses, train(eager, eager, batches))
    assert losses[-1] < 0.8 * losses[0]


def padding_mask():
    mask = torch.rand(2, 1, 5, 7) > 0.4
    mask[0, 0, 2] = False  # a query that sees no key
    return mask


ATTENTION = {
    "causal": (4, lambda: {"is_causal": True, "scale": 0.3}),
    "masked": (4, lambda: {"attn_mask": padding_mask()}),
    "grouped": (2, lambda: {"attn_mask": torch.randn(5, 7), "enable_gqa": True}),
}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kind", ATTENTION)
def test_attention_and_its_gradients(kind, fused):
    heads, make_keywords = ATTENTION[kind]
    keywords, weights = make_keywords(), torch.randn(2, 5, 32)
    inputs = [
        torch.randn(2, length, count, 8, requires_grad=True)
        for length, count in ((5, 4), (7, heads), (7, heads))
    ]

    def attend(*tensors):
        by_head = [(tensor * 0.9).transpose(1, 2) for tensor in tensors]
        result = functional.scaled_dot_product_attention(*by_head, **keywords)
        return result.transpose(1, 2).view(2, 5, 32).tanh()

    with compiled_code_runs(graphs=2) as metrics:
        got = compile_strictly(attend, {"use_fused_aten_ops": fused})(*inputs)
        got = got, torch.autograd.grad(got, inputs, weights)
    want = attend(*inputs)
    close(got, (want, torch.autograd.grad(want, inputs, weights)))
    assert [("torch" in graph["run_by"]) for graph in metrics.data["graphs"]] == [fused, fused]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolution_and_pooling_train_with_their_backward_passes_in_torch(layout):
    eager = nn.Sequential(
        nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Tanh()
    ).to(memory_format=layout)
    model, x = copy.deepcopy(eager), torch.randn(2, 3, 8, 8).contiguous(memory_format=layout)
    pooling = {"max_pool2d_with_indices", "max_pool2d_with_indices_backward"}
    with compiled_code_runs({"convolution_backward", *pooling}):
        got = compile_strictly(model)(x)
        got.square().sum().backward()
    want = eager(x)
    want.square().sum().backward()
    close(got, want)
    assert got.stride() == want.stride()
    close(gradients(model), gradients(eager))
    close(model.state_dict(), eager.state_dict())


def test_statistics_over_a_dynamic_axis():
    def standardise(x):
        variance, mean = torch.var_mean(x, 0)
        return ((x - mean) * variance.rsqrt()).tanh().mean()

    compiled = compile_strictly(standardise, dynamic=True)
    with compiled_code_runs(graphs=2):
        for rows in (4, 9):
            x = torch.randn(rows, 3, requires_grad=True)
            close(*(torch.autograd.grad(call(x), x) for call in (compiled, standardise)))


def test_backward_twice_with_a_retained_graph():
    x = torch.randn(5, requires_grad=True)
    with compiled_code_runs():
        y = compile_strictly(lambda x: (x * x).tanh().sum())(x)
        first = torch.autograd.grad(y, x, retain_graph=True)
        close(torch.autograd.grad(y, x), first)
    close(first, torch.autograd.grad((x * x).tanh().sum(), x))
