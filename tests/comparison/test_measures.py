import math

import numpy as np
import pytest

from omep.comparison.measures import disagreement, relative_error, top1_agreement, worst_cosine


@pytest.mark.parametrize(
    ("got", "want", "error"),
    [
        ([1.0, -4.0], [2.0, -4.0], 0.25),
        ([100.001, 0.001], [100.0, 0.0], 1e-5),
        ([math.nan, math.inf, 1.0], [math.nan, math.inf, 2.0], 0.5),
        ([math.nan, math.inf], [math.nan, math.inf], 0),
        ([math.nan], [1.0], math.inf),
        ([1.0], [math.nan], math.inf),
        ([math.inf], [-math.inf], math.inf),
        ([-3e38, 2.0], [-3e38, 1.0], 1),
        ([-3.0003e38, 1.0], [-3e38, 1.0], 1e-4),
        ([0.0, 1.0], [-3e38, 1.0], 1),
        ([[1.0]], [1.0], math.inf),
        ([1], [1.0], math.inf),
        (3.0, 2.0, 0.5),
        ([], [], 0),
        (["a"], ["b"], math.inf),
    ],
)
def test_the_error_and_the_verdict_follow_one_rule(got, want, error):
    got, want = [np.array(got)], [np.array(want)]
    assert relative_error(got, want) == pytest.approx(error)
    assert (disagreement(got, want) is None) == (error < 1e-3)


def test_integers_must_be_equal():
    words = disagreement([np.int64([7, 100000])], [np.int64([7, 100001])])
    assert words == "output 0 differs in 1 of 2 elements"


def test_sequences_and_maps_are_compared_item_by_item():
    want = [[{"cat": 0.25, "dog": 0.75}], [np.ones(2)]]
    assert disagreement([[{"dog": 0.75001, "cat": 0.25}], [np.ones(2)]], want) is None
    assert "output 0" in disagreement([[{"cat": 0.75, "dog": 0.25}], [np.ones(2)]], want)
    assert "output 0" in disagreement([[{"cat": 0.25, "cow": 0.75}], [np.ones(2)]], want)
    assert "output 1" in disagreement([want[0], [np.ones(2)] * 2], want)


def test_noise_in_one_output_excuses_nothing_in_another():
    want = [np.ones(8), np.ones(8)]
    nudged = [[want[0] + 0.1, want[1]]]
    assert disagreement([want[0] + 0.1, want[1]], want, nudged=nudged) is None
    assert "output 1" in disagreement([want[0], want[1] + 0.01], want, nudged=nudged)


def test_a_size_may_differ_only_if_roundings_decide_it():
    got, want = [np.ones(3)], [np.ones(4)]
    assert disagreement(got, want, nudged=[[np.ones(5)]]) is None
    assert disagreement(got, want, nudged=[[np.zeros(4)]])


@pytest.mark.parametrize(
    ("got", "want", "cosine", "top1"),
    [
        ([[2, 0], [4, 3]], [[1, 0], [3, 4]], 0.96, 0.5),
        ([[4], [3]], [[3], [4]], 0.96, None),
        ([[0, 0], [-math.inf, 1]], [[0, 0], [-math.inf, 2]], 1, 1),
        ([[0, 0]], [[0, 1]], 0, 0),
        ([], [], None, None),
    ],
)
def test_cosine_is_the_worst_samples_and_top1_the_share_of_rows(got, want, cosine, top1):
    got, want = ([np.int64([1, 2]), np.float32(one)] for one in (got, want))
    assert worst_cosine(got, want) == pytest.approx(cosine)
    assert top1_agreement(got, want) == top1
