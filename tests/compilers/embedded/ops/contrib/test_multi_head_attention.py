"""MultiHeadAttention, Attention and QAttention of the domain com.microsoft."""

import functools

import numpy as np

from tests.compilers.embedded.expressions import (
    calls,
    check,
    check_errors,
    dynamic,
    fed,
    follows_recent_ort,
    number,
    op,
    printed,
)
from tests.support import integers, random

pytestmark = follows_recent_ort

contrib = functools.partial(op, domain="com.microsoft", num_heads=2)
LOWEST = float(np.finfo(np.float32).min)
#: Batch, new tokens and past.
SIZES = [(2, 9, 3), (1, 1, 70), (3, 80, 0)]


def each(shape):
    return fed(*(shape(*sizes) for sizes in SIZES))


def flags(*shape):
    """The first sequence starts with padding, and the last is nothing else."""
    mask = (random(*shape) > -0.5).astype(np.int32)
    mask[0, ..., :1], mask[2:] = 0, 0
    return mask


def int32(*values):
    return np.array(values, np.int32)


X, WEIGHTS, BIAS = each(lambda b, s, p: (b, s, 12)), random(12, 48) / 4, random(48)
ENDS = fed(int32(4, 12), int32(1), int32(33, 80, 0))
PADDING = each(lambda b, s, p: flags(b, s))
SCORES_BIAS = each(lambda b, s, p: (1, 2, s, s))


def test_attention_with_each_form_of_mask():
    masks = [
        None,
        ENDS,
        dynamic(int32(7, 9, 2, -1), int32(1, 0, 1, 0, 1), int32(80, 50, 20, 3, 0, 30)),
        PADDING,
        dynamic(flags(2, 1), flags(1, 1), flags(1, 1)),
        each(lambda b, s, p: flags(b, s, s)),
    ]
    results = [
        contrib("Attention", X, WEIGHTS, BIAS, mask, unidirectional=causal, mask_filter_value=value)
        for mask in masks
        for causal, value in ((0, LOWEST), (1, -3.0))
    ]
    sizes = {"qkv_hidden_sizes": [12, 12, 24], "scale": 0.7}
    results += [
        contrib("Attention", X, WEIGHTS, BIAS, PADDING, unidirectional=1, mask_filter_value=LOWEST),
        contrib("Attention", X, WEIGHTS, BIAS, None, None, SCORES_BIAS, unidirectional=1, **sizes),
    ]
    assert calls(results, "attention") == len(results)
    check(results)


def test_attention_with_a_past():
    past, mask = each(lambda b, s, p: (2, b, 2, p, 8)), each(lambda b, s, p: flags(b, p + s))
    settings = {"unidirectional": 1, "mask_filter_value": -20.0, "outputs": 2}
    check(
        [
            *contrib("Attention", X, WEIGHTS, BIAS, mask, past, **settings),
            *contrib("Attention", X, WEIGHTS, BIAS, outputs=2),
        ]
    )


def test_padded_and_later_keys_are_skipped():
    assert "key_lengths" in printed(
        [contrib("Attention", X, WEIGHTS, BIAS, ENDS, mask_filter_value=LOWEST)]
    )
    text = printed([contrib("Attention", X, WEIGHTS, BIAS, unidirectional=1)])
    assert "causal = True" in text
    assert "score_mod" not in text


def test_quantized_attention():
    x = each(lambda b, s, p: integers(np.uint8, b, s, 12))
    signed, unsigned = integers(np.int8, 12, 48, bits=7), integers(np.uint8, 12, 48)
    scale, scales, zero = number(0.01), abs(random(48)) / 300, number(120, np.uint8)
    past, zeros = each(lambda b, s, p: (2, b, 2, p, 8)), integers(np.uint8, 48)
    cached = x, unsigned, BIAS, scale, scales, None, zero, zeros, past
    masked = x, signed, BIAS, scale, number(0.004), ENDS, zero
    check(
        [
            contrib("QAttention", *masked, mask_filter_value=LOWEST),
            *contrib("QAttention", *cached, unidirectional=1, outputs=2),
        ],
        tolerance=3e-5,
    )


def test_multi_head_attention():
    q, v = each(lambda b, s, p: (b, s, 24)), each(lambda b, s, p: (b, s + 1, 10))
    k = each(lambda b, s, p: (b, s + 1, 24))
    by_head, past = each(lambda b, s, p: (b, 2, p + 2, 12)), each(lambda b, s, p: (b, 2, p, 12))
    mask, bias = each(lambda b, s, p: flags(b, s + 1)), each(lambda b, s, p: (b, 1, s, s + 1))
    attend = functools.partial(contrib, "MultiHeadAttention")
    check(
        [
            attend(q, k, v, random(58), mask, bias, mask_filter_value=-9.0, scale=0.2),
            attend(q, k, v, None, ENDS, mask_filter_value=LOWEST),
            attend(q, k, v, unidirectional=1),
            *attend(q, by_head, by_head, random(72), outputs=3),
            *attend(q, q, q, random(72), None, None, past, past, unidirectional=1, outputs=3),
        ]
    )


def test_bad_masks_and_sizes_raise():
    x = fed((2, 3, 12))
    ends = dynamic(int32(3, 1), int32(3, -1), int32(3), int32(1, 1, 1))
    check_errors(contrib("Attention", x, WEIGHTS, BIAS, ends))
    mask = dynamic(flags(2, 3), flags(2, 2), flags(1, 3), flags(2, 1), flags(2, 3), flags(2, 3))
    k = dynamic(*[(2, 3, 12)] * 4, (1, 3, 12), (2, 3, 10))
    check_errors(contrib("MultiHeadAttention", x, k, x, None, mask))
