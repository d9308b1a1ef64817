"""The timing mode of the random graphs. A test double stands in for the clock."""

import pytest

from tools.random_graphs import speed
from tools.random_graphs.draft import USUAL
from tools.random_graphs.generate import generate
from tools.random_graphs.large import LargeDraft


def _chain():
    draft = LargeDraft(0, 18)
    x = draft.operand([300, 64], constant=0)
    draft.open.append(draft.add("Tanh", draft.add("Mul", x, x), rounds=True))
    return draft.case()


@pytest.mark.parametrize(
    ("ratios", "is_loss"), [([1.2], False), ([0.5, 0.5, 0.99], False), ([0.5, 0.9, 0.8, 0.7], True)]
)
def test_a_loss_counts_only_if_every_repeat_loses(monkeypatch, ratios, is_loss):
    pending = iter(ratios)

    def trial_double(*_):
        return speed.Trial(1e-3, next(pending))

    monkeypatch.setattr(speed, "_trial", trial_double)
    assert speed.measure(_chain(), threads=1).is_loss == is_loss
    assert not list(pending)


def test_a_loss_must_exceed_the_ratio_and_the_margin():
    trials = speed.Trial(1e-3, 0.96), speed.Trial(1e-3, 0.98), speed.Trial(5e-6, 0.8)
    assert [trial.is_loss for trial in trials] == [True, False, False]


def test_timed_graphs_are_large_and_some_are_dynamic():
    inputs = [v for seed in range(8) for v in generate(seed, 18, LargeDraft).sources()]
    assert max(value.arrays[USUAL].size for value in inputs) > 100_000
    assert {isinstance(size, int) for value in inputs for size in value.declared} == {True, False}
