import copy

import onnx
import pytest
import torch
from torch import nn

from tests.torch.support import compile_strictly, compiled_code_runs, gradients, small_network

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def error(got, exact):
    return (got.float() - exact).norm() / exact.norm()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(30, 64)
        self.layer = nn.TransformerEncoderLayer(64, 2, 96, 0.0, "gelu", batch_first=True)

    def forward(self, ids):
        return self.layer(self.words(ids))


@HALVES
@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_a_half_model_is_as_close_to_float32_as_eager_mode(dtype, freeze, tmp_path):
    model, ids = Block().to(dtype), torch.randint(30, (2, 9))
    exact = copy.deepcopy(model).float()(ids)
    with compiled_code_runs(graphs=1) as metrics:
        got = compile_strictly(model, {"freeze": freeze, "dump_dir": tmp_path})(ids)
    assert got.dtype == dtype
    assert error(got, exact) <= error(model(ids), exact)
    assert metrics.data["graphs"][0]["left_on_ort"] == []
    (path,) = tmp_path.glob("inference_*.onnx")
    types = {value.type.tensor_type.elem_type for value in onnx.load(path).graph.input}
    assert onnx.TensorProto.FLOAT not in types


@HALVES
def test_autocast_trains(dtype):
    exact, x = small_network(), torch.randn(8, 20)
    eager, model = copy.deepcopy(exact), copy.deepcopy(exact)
    with compiled_code_runs(graphs=2):
        with torch.autocast("cpu", dtype):
            got, want = compile_strictly(model)(x), eager(x)
        for result in (got, want, exact(x)):
            result.float().square().sum().backward()
    assert got.dtype == want.dtype == dtype
    assert error(got, exact(x)) <= error(want, exact(x))
    for name, gradient in gradients(exact).items():
        assert error(gradients(model)[name], gradient) < 2 * torch.finfo(dtype).eps


@HALVES
def test_casts_comparisons_and_steps_round_as_in_eager_mode(dtype):
    def function(x, wide):
        tripled = x * 3
        return (
            *(wide - wide.to(dtype).float(), x == 0.1, x > 0.1, x <= wide[0], tripled == wide),
            *(tripled.floor(), tripled.int(), tripled.argmax(), torch.cat([x, tripled]), x.sum()),
        )

    x = torch.tensor([0.1, 1 / 3, 171.0, 171.0, 1365.0, 1366.0, -2.5], dtype=dtype)
    wide = torch.cat([torch.tensor([0.1]), (x[1:] * 3).float()])
    with compiled_code_runs():
        torch.testing.assert_close(
            compile_strictly(function)(x, wide), function(x, wide), rtol=0, atol=0
        )
