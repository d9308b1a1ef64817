"""Pickles name classes by their module, so the paths that a release wrote must stay."""

import pickle

import pytest
import torch

import omep.torch
from tests.torch.support import STOCK_ORT, close, small_network

RELEASED_PATHS = {
    b"omep.torch._frontends.wrapper": b"omep.torch._wrapper",
    b"omep.torch._dynamo.backend": b"omep.torch._backend",
}


@pytest.mark.parametrize(
    "wrap",
    [omep.torch.ONNXMLIRTorch, lambda model, _: torch.compile(model, backend="omep")],
    ids=["wrapper", "torch.compile"],
)
@torch.no_grad()
def test_a_pickle_with_the_released_paths_opens(wrap):
    model, x = small_network(), torch.randn(4, 20)
    content = current = pickle.dumps(wrap(model, STOCK_ORT), protocol=2)
    for path, released in RELEASED_PATHS.items():
        content = content.replace(path, released)
    assert content != current
    close(pickle.loads(content)(x), model(x))
