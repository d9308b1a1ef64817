"""Integer types at their ends, and sums so long that the order of their terms shows."""

import pytest
import torch
from torch.nn import functional

from omep.torch import explain_context
from tests.torch.support import STOCK_ORT, STRICT, fallen_back

BOTH = pytest.mark.parametrize("options", [STRICT, STOCK_ORT], ids=["omep", "ort"])
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def ends_of(dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return torch.tensor([[low, high, high - 1, 5], [low + 1, high // 2 + 2, 0, high]], dtype=dtype)


def run(function, options, *inputs, **how):
    with explain_context() as metrics:
        got = torch.compile(function, backend="omep", options=options, fullgraph=True, **how)(
            *inputs
        )
    return got, fallen_back(metrics)


@BOTH
def test_shifts_and_totals_keep_their_type_and_wrap(options):
    def function(*tensors):
        return [
            (x << 4, x >> 3, (x << 4).float(), x.sum(), x.sum(1, dtype=x.dtype), x.cumsum(1))
            for x in tensors
        ]

    inputs = list(map(ends_of, INTEGERS))
    got, in_torch = run(function, options, *inputs)
    torch.testing.assert_close(got, function(*inputs), rtol=0, atol=0)
    assert not in_torch


@BOTH
def test_division_at_the_ends_of_a_type(options):
    def function(*tensors):
        return [(x // 3, x % 3, x.fmod(7), x.div(3, rounding_mode="trunc")) for x in tensors]

    inputs = list(map(ends_of, INTEGERS))
    torch.testing.assert_close(run(function, options, *inputs)[0], function(*inputs))


def test_numbers_that_do_not_fit_a_type_and_shifts_past_its_width():
    def function(x, places):
        return x + 300, x * -1, x == 510, x > -1, x & 0x0F, x >> places, x << 9, x.clamp(3, 200)

    inputs = ends_of(torch.uint8), torch.tensor([0, 4, 8, 200], dtype=torch.uint8)
    torch.testing.assert_close(run(function, STOCK_ORT, *inputs)[0], function(*inputs))


@BOTH
@pytest.mark.parametrize("dynamic", [False, True])
def test_long_sums_means_and_scans_do_not_drift(options, dynamic):
    def function(x):
        flat = x.flatten()
        return (
            *(x.sum(), x.sum(0), x.mean(), x.mean(0), flat.cumsum(0), x.cumsum(0)),
            *(functional.mse_loss(x, x * 2), (x - 0.2).logsumexp(0), x.t().sum(1)),
        )

    x = torch.full((400_000, 3), 0.1)
    got, in_torch = run(function, options, x, dynamic=dynamic)
    torch.testing.assert_close(got, function(x), rtol=2e-6, atol=0)
    assert not in_torch


@BOTH
def test_integers_that_no_float_holds_in_vectors_and_as_constants(options):
    big = 2**55 + 1

    def function(x, y):
        return (
            *(x.maximum(y), x.minimum(y), x.clamp(-big, big), x.relu(), x.abs(), x.sign(), -x),
            *(x.amax(1), x.amin(0), x.argmax(1), x.argmin(0), x % 7, x % big, x << 40, x >> 33),
            *(x + big, x * big, x == big, torch.full_like(x, big), x.masked_fill(x < 0, big)),
            *(x.add(y, alpha=big), functional.pad(x, (1, 1), value=2**40 + 1), x.int(), x.byte()),
        )

    values = torch.tensor(
        [big, big + 1, -big, 2**31, 2**32 - 1, -(2**31) - 1, 2**63 - 1, -(2**63), 1]
    )
    x, y = values[torch.randint(len(values), (2, 3, 67))]
    torch.testing.assert_close(run(function, options, x, y)[0], function(x, y), rtol=0, atol=0)


@BOTH
def test_norms_and_pools_over_a_long_axis(options):
    def function(x):
        return (
            *(
                functional.layer_norm(x, x.shape[1:]),
                functional.group_norm(x, 1),
                x.std(),
                x.norm(),
            ),
            functional.adaptive_avg_pool2d(x, 1),
        )

    x = torch.tensor([0.1, 0.3, 0.7]).repeat(1, 2, 1000, 200)
    exact = [result.float() for result in function(x.double())]
    torch.testing.assert_close(list(run(function, options, x)[0]), exact, rtol=2e-5, atol=0)
