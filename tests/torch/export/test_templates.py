import torch
from torch import nn

from omep.torch._export import templates
from tests.torch.support import STOCK_ORT, close


@torch.no_grad()
def test_repeated_layers_are_translated_once(tmp_path, monkeypatch):
    counts = []
    for layers in (1, 5):
        monkeypatch.setattr(templates, "_templates", {})
        blocks = [(nn.Linear(6, 6), nn.LayerNorm(6), nn.GELU()) for _ in range(layers)]
        model, x = nn.Sequential(*(part for block in blocks for part in block)), torch.randn(3, 6)
        options = STOCK_ORT | {"cache_dir": tmp_path}
        close(torch.compile(model, backend="omep", options=options)(x), model(x))
        counts.append(len(templates._templates))
    assert counts[0] == counts[1] > 0


def test_sizes_with_symbols_of_their_own_share_a_template(tmp_path, monkeypatch):
    monkeypatch.setattr(templates, "_templates", {})
    options = STOCK_ORT | {"cache_dir": tmp_path}
    compiled = torch.compile(
        lambda xs: [x.exp() for x in xs], backend="omep", options=options, dynamic=True
    )
    inputs = [torch.randn(size) for size in (3, 4, 5)]
    close(compiled(inputs), [x.exp() for x in inputs])
    assert len(templates._templates) == 1


def test_nodes_that_differ_only_in_a_constant_or_a_repeated_operand_are_told_apart():
    def function(x, y, n):
        return 1 / (x * 0.0), 1 / (x * -0.0), x * x, x * y, n + 1, n + 1.0, n + True

    inputs = torch.rand(4) + 1, torch.rand(4), torch.arange(4)
    close(torch.compile(function, backend="omep", options=STOCK_ORT)(*inputs), function(*inputs))
