import onnx
import pytest
import torch
from torch.nn import functional

from tests.torch.support import close, compile_strictly, compiled_code_runs


def repeated(x):
    return x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2)


def interleaved(x):
    """Not grouped-query attention's order of heads."""
    return x[:, None].expand(-1, 3, -1, -1, -1).flatten(1, 2)


@pytest.mark.parametrize("length", [1, 4])
def test_grouped_heads_with_each_kind_of_mask(length):
    def attend(q, k, v, padding, bias):
        run = functional.scaled_dot_product_attention
        return (
            run(q, repeated(k), repeated(v), padding),
            run(q, interleaved(k), interleaved(v)),
            run(q, k, v, bias, enable_gqa=True, scale=0.7),
            run(q, k, v, is_causal=True, enable_gqa=True),
        )

    padding = torch.rand(2, 1, length, 5) > 0.3
    padding[0, 0, 0] = False  # a query that sees no key
    inputs = torch.randn(2, 6, length, 8), *torch.randn(2, 2, 2, 5, 8), padding
    inputs += (torch.randn(2, 6, length, 5),)
    with compiled_code_runs():
        close(compile_strictly(attend)(*inputs), attend(*inputs))


def test_one_token_reads_a_shared_cache_without_repeating_it(tmp_path):
    def attend(q, k):
        return functional.scaled_dot_product_attention(q, repeated(k), repeated(k))

    q, k = torch.randn(1, 6, 1, 8), torch.randn(1, 2, 5, 8)
    close(compile_strictly(attend, {"dump_dir": tmp_path})(q, k), attend(q, k))
    (path,) = tmp_path.glob("inference_*.onnx")
    assert "Expand" not in [node.op_type for node in onnx.load(path).graph.node]
