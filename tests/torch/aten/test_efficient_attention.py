import numpy as np
import pytest
import torch
from torch.nn import functional

from omep.torch import init_aten_op_executor
from tests.torch.aten.test_executor import aten, constant, floats, model_of, stock
from tests.torch.support import close

NAME = "_scaled_dot_product_efficient_attention"


def both_passes(feeds, causal=False, dropout=0.0):
    init_aten_op_executor()
    bias = "bias" if "bias" in feeds else ""
    saved = ["y", "logsumexp", "seed", "offset"]
    wanted = ["dq", "dk", "dv", bias and "dbias"]
    nodes = [
        constant("yes", True),
        constant("p", np.float32(dropout)),
        constant("causal", causal),
        constant("scale", np.float32(0.4)),
        constant("mask", [1, 1, 1, bool(bias)]),
        aten(NAME, ["q", "k", "v", bias, "yes", "p", "causal", "scale"], saved),
        aten(
            f"{NAME}_backward",
            ["dy", "q", "k", "v", bias, *saved, "p", "mask", "causal", "scale"],
            wanted,
        ),
    ]
    inputs = [floats(name, list(value.shape)) for name, value in feeds.items()]
    session = stock(model_of(nodes, inputs, [floats(name) for name in ["y", *wanted] if name]))
    arrays = {name: value.detach().numpy() for name, value in feeds.items()}
    return list(map(torch.from_numpy, session.run(None, arrays)))


@pytest.mark.parametrize("causal", [False, True], ids=["bias", "causal"])
def test_results_and_gradients_are_torchs(causal):
    shapes = {"q": (2, 3, 5, 8), "k": (2, 3, 7, 8), "v": (2, 3, 7, 4)}
    shapes |= {} if causal else {"bias": (2, 1, 5, 7)}
    feeds = {name: torch.randn(shape, requires_grad=True) for name, shape in shapes.items()}
    grad = torch.randn(2, 3, 5, 4)
    want = functional.scaled_dot_product_attention(*feeds.values(), is_causal=causal, scale=0.4)
    gradients = torch.autograd.grad(want, list(feeds.values()), grad)
    close(both_passes(feeds | {"dy": grad}, causal), [want, *gradients])


def test_the_backward_pass_drops_what_the_forward_pass_dropped():
    """With the identity for values, the result is the weights that were kept."""
    eye = torch.eye(8).expand(1, 2, 8, 8).contiguous()
    feeds = {"q": torch.randn(1, 2, 8, 8), "k": torch.randn(1, 2, 8, 8), "v": eye, "dy": eye}
    weights, _, _, grad_value = both_passes(feeds, dropout=0.5)
    assert 0.25 < (weights == 0).float().mean() < 0.75
    close(grad_value, weights.mT)
