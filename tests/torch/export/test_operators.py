"""Operators against eager mode: faults that the exporter has, and a sample of torch's own cases."""

import random

import pytest
import torch
from torch.nn import functional

from omep.torch import explain_context
from tests.torch.support import STOCK_ORT, STRICT, fallen_back

pytest.importorskip("expecttest")

from tests.torch import sweep

NAN, INF, LOWEST = torch.nan, torch.inf, torch.finfo(torch.float32).min
ODD = torch.tensor([[1.0, INF, NAN, NAN], [-INF, 0, 2, -3], [NAN, 5, 1, 0]])
TINY = torch.tensor([1e-12, -1e-7, 3e-4, 0.0, -1.0, 30.0, INF])
LONG = torch.tensor([2**40 + 1, -(2**40) - 1, 16777217, -7, 0])
IMAGE = torch.linspace(-1, 1, 50).view(1, 2, 5, 5)

#: A function, its argument, and the operators that must run in torch for it to be right.
EDGES = {
    "extremes keep NaN": (lambda x: (x.amax(1), x.amin(), x.max(), *x.min(0)), ODD, ()),
    "places of NaN": (lambda x: (x.argmax(1), x.argmin(1), x.argmax()), ODD, ()),
    "clamps beside infinity": (
        lambda x: (x.clamp(min=0.5), x.clamp_max(2), x.clamp(-1, 1), x.clamp(x[1], x[2]), x.relu()),
        ODD,
        (),
    ),
    "pools of NaN and infinities": (
        lambda x: (functional.max_pool2d(x, 2, 1, 1), functional.max_pool1d(x[0], 2)),
        torch.tensor([[[-INF, -INF, 1, NAN], [-INF, -INF, LOWEST, LOWEST], [NAN, 3, -INF, INF]]]),
        (),
    ),
    "sampling outside an image with NaN": (
        lambda x: functional.grid_sample(x + 1, x.new_full((1, 1, 1, 2), 3), align_corners=False),
        ODD.roll(2, 1)[None, None],
        ["grid_sampler_2d"],
    ),
    "roots": (lambda x: (x**0.5, x**-0.5, x**1.5), ODD, ()),
    "sign and norm": (lambda x: (x.sign(), x.norm(INF, 1)), ODD, ()),
    "digits near zero": (lambda x: (x.log1p(), x.expm1()), TINY, ()),
    "long division": (lambda x: (x // 3, x % 3, x.div(3, rounding_mode="trunc")), LONG, ()),
    "long power": (lambda x: (x + 1) ** 2, LONG[2:], ["pow"]),
    "division by a tensor": (lambda x: x // (x * 0 - 3), LONG, ["div"]),
    "angle of the negative axis": (lambda x: torch.atan2(x * 0, x), LONG.float(), ["atan2"]),
    "diagonal beside NaN": (lambda x: x.diagonal() + 1, ODD.roll(1, 0), ["diagonal"]),
    "stable sort": (lambda x: (x + 1).sort(stable=True), ODD, ["sort"]),
    "squeeze of a long axis": (lambda x: x.squeeze((0, 1)) + 1, IMAGE, ()),
    "storage": (lambda x: (x.mT + 1).as_strided((3, 3), (2, 5), 4) * 2, IMAGE, ["as_strided"]),
    "divisor": (
        lambda x: functional.avg_pool2d(x + 1, 2, divisor_override=3),
        IMAGE,
        ["avg_pool2d"],
    ),
    "slice assignment": (lambda x: x.slice_scatter(x[:, :, :2] * 2, 2, -3, -1), IMAGE, ()),
    "broadcast copy": (lambda x: (x + 1).copy_(x[0, 0, 0] > 0), IMAGE, ()),
    "group norm": (
        lambda x: functional.group_norm(x + 9, 1, x[0, :, 0, 0], x[0, :, 1, 1] * 9),
        IMAGE,
        (),
    ),
    "fractional range": (lambda x: torch.arange(0, 2.1, 0.3) + x[0], TINY, ["arange"]),
    "even steps": (lambda x: torch.linspace(-3, 4, 50, dtype=x.dtype) + x[0], LONG, ["linspace"]),
    "empty operand": (lambda x: torch.cat([torch.tensor([]), x], -2), IMAGE, ()),
}


@pytest.mark.parametrize("options", [STRICT, STOCK_ORT], ids=["omep", "ort"])
@pytest.mark.parametrize("name", EDGES)
def test_edges(name, options):
    function, x, in_torch = EDGES[name]
    with explain_context() as metrics:
        got = torch.compile(function, backend="omep", options=options, fullgraph=True)(x)
    torch.testing.assert_close(got, function(x), rtol=1e-5, atol=0, equal_nan=True)
    assert fallen_back(metrics) == set(in_torch)
    assert metrics.data["graphs"][0]["segments"]


def test_integer_division_by_zero_raises():
    compiled = torch.compile(lambda a, b: (a + 1) % b, backend="omep", options=STRICT)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(LONG, LONG)


def assert_agreement(outcomes):
    assert {name: o.detail for name, o in outcomes.items() if o.verdict == "wrong"} == {}
    compiled = [o for o in outcomes.values() if o.verdict in ("compiled", "mixed")]
    assert len(compiled) >= len(outcomes) / 3


def sample(infos, count):
    return [(name, infos[name]) for name in random.Random(0).sample(sorted(infos), count)]


@pytest.mark.parametrize(
    ("dtypes", "count", "samples", "inputs"),
    [
        ([torch.float32], 40, 2, ("plain",)),
        ([torch.float32], 8, 1, ("extremes", "saturated", "strided")),
        (sweep.INTEGERS, 15, 1, ("extremes",)),
    ],
    ids=["float32", "odd float32", "integers"],
)
def test_a_sample_of_opinfo(dtypes, count, samples, inputs):
    infos = sample(sweep.operators(dtypes), count)
    assert_agreement(
        {n: sweep.check_operator(info, dtypes, STRICT, samples, inputs=inputs) for n, info in infos}
    )


@pytest.mark.parametrize("training", [False, True])
def test_a_sample_of_moduleinfo(training):
    infos = sample(sweep.modules(), 10)
    assert_agreement({name: sweep.check_module(info, training, STRICT, 1) for name, info in infos})
