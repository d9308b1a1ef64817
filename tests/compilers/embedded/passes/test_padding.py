"""Skipping padded tokens gives ORT's answers, and what only looks like padding is computed."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from omep.compilers.embedded.pipeline import stages
from omep.compilers.embedded.target import Target
from omep.graph.onnx_io import from_model
from omep.native.cpu import named_cpu
from tests.compilers.embedded.expressions import (
    INF,
    NAN,
    Model,
    check,
    fed,
    number,
    on_this_cpu,
    op,
    size_of,
)
from tests.support import compiled_session, int64, ort_session, random

LOWEST = np.finfo(np.float32).min
HEADS, WIDTH = 2, 16
MICROSOFT = {"domain": "com.microsoft"}


def prefixes(tokens, *lengths):
    return (np.arange(tokens) < np.array(lengths).reshape(-1, 1)).astype(np.float32)


def rows(*texts):
    return np.array([[int(digit) for digit in text] for text in texts], np.float32)


MASKS = [
    prefixes(70, 70, 1, 33, 8, 49, 17),
    prefixes(5, 2, 3),
    prefixes(9, 9, 9),
    prefixes(12, 4),
    prefixes(1, 1, 1),
    # Left padding, holes, and a sequence with no token.
    rows("0001111", "1010100", "0000000", "0100000", "1110000"),
]
ODD_MASKS = [
    np.array([[1, 0.5, 0, 0], [0.5, 0.25, 0, 0], [1, 0, 0, 0.5], [1, 2, 0, 0]], np.float32)
]


def states_for(masks):
    return [random(*mask.shape, WIDTH, seed=n) for n, mask in enumerate(masks)]


class Encoder:
    """Layers of BERT, on hidden states and a mask that are fed."""

    def __init__(self, masks=MASKS, states=None):
        self.x, self.mask = fed(*(states or states_for(masks))), fed(*masks)
        self._seeds = itertools.count()

    def weight(self, *shape):
        return random(*shape, seed=next(self._seeds)) / np.float32(4)

    def linear(self, x, columns=WIDTH):
        return op("Add", op("MatMul", x, self.weight(WIDTH, columns)), self.weight(columns))

    def heads(self, x, perm=(0, 2, 1, 3)):
        split = op("Reshape", self.linear(x), int64(0, 0, HEADS, WIDTH // HEADS))
        return op("Transpose", split, perm=perm)

    def keys(self):
        return op("Unsqueeze", self.mask, int64(1, 2))

    def added(self, scores, value=LOWEST):
        return op("Add", scores, op("Mul", op("Sub", number(1), self.keys()), number(value)))

    def chosen(self, scores):
        return op("Where", op("Cast", self.keys(), to=9), scores, number(-INF))

    def squared(self, scores):
        """Padded queries see nothing either."""
        both = op("Mul", self.keys(), op("Unsqueeze", self.mask, int64(1, 3)))
        return op("Where", op("Equal", both, number(0)), number(LOWEST), scores)

    def positions(self, axis):
        count = op("Squeeze", size_of(self.mask, 1))
        places = op("Range", number(0, np.int64), count, number(1, np.int64))
        return op("Unsqueeze", op("Cast", places, to=1), int64(axis))

    def biased(self, scores):
        distance = op("Abs", op("Sub", self.positions(0), self.positions(1)))
        return self.added(op("Sub", scores, op("Mul", distance, self.weight(HEADS, 1, 1))))

    def causal(self, scores):
        is_later = op("Greater", self.positions(0), self.positions(1))
        return self.added(op("Where", is_later, number(LOWEST), scores))

    def attention(self, x, masked):
        scores = op("MatMul", self.heads(x), self.heads(x, (0, 2, 3, 1)))
        weights = op("Softmax", masked(op("Div", scores, number(3))))
        mixed = op("Transpose", op("MatMul", weights, self.heads(x)), perm=[0, 2, 1, 3])
        return self.merge(mixed)

    def merge(self, heads):
        return op("Reshape", heads, int64(0, 0, WIDTH))

    def fused(self, x, value=LOWEST):
        weights, mask = self.weight(WIDTH, 3 * WIDTH), op("Cast", self.mask, to=6)
        attributes = {"num_heads": HEADS, "mask_filter_value": float(value), **MICROSOFT}
        return op("Attention", x, weights, self.weight(3 * WIDTH), mask, **attributes)

    def layer(self, x, style):
        mixed = self.fused(x) if style == "fused" else self.attention(x, getattr(self, style))
        return self.finish(x, mixed)

    def finish(self, x, mixed):
        total = op("Add", x, op("Gelu", self.linear(mixed)))
        return op("LayerNormalization", total, self.weight(WIDTH), self.weight(WIDTH))

    def hidden(self, *styles, between=lambda x: x):
        x = self.layer(self.x, styles[0] if styles else "added")
        for style in styles[1:] or ["added"]:
            x = self.layer(between(x), style)
        return x

    def column(self):
        return op("Unsqueeze", self.mask, int64(2))

    def mean(self, x):
        total = op("ReduceSum", op("Mul", x, self.column()), int64(1))
        return op("Div", total, op("Max", op("ReduceSum", self.column(), int64(1)), number(1e-9)))

    def highest(self, x):
        return op(
            "ReduceMax", op("Where", op("Cast", self.column(), to=9), x, number(-9)), int64(1)
        )

    def weighed(self, x):
        return op("MatMul", op("Unsqueeze", self.mask, int64(1)), x)


def first(x):
    return op("Gather", x, number(0, np.int64), axis=1)


def verdict(results, padding="exact"):
    target = replace(Target.for_cpu(named_cpu("avx2"), {}), padding=padding)
    programs = stages(from_model(Model(results).proto), target)
    return next(program for name, program in programs if name == "skip_padding").padding


def check_skipped(results, **options):
    assert verdict(results) == "skipped"
    check(results, **options)


@pytest.mark.parametrize("machine", ["16x32", "8x16"], indirect=True)
def test_first_token_of_every_tile_edge(machine):
    check_skipped([first(Encoder(MASKS + ODD_MASKS).hidden())], machine=machine)


@pytest.mark.parametrize("style", ["added", "chosen", "squared", "biased", "causal", "fused"])
def test_each_kind_of_mask_and_pooling(style):
    e = Encoder(MASKS + ODD_MASKS)
    x = e.layer(e.x, style)
    two = op("Slice", x, int64(0), int64(2), int64(1))
    check_skipped([first(x), two, e.mean(x), e.highest(x), e.weighed(x), op("Mul", x, e.column())])


@pytest.mark.parametrize("texts", [["10101100"], ["01101110", "11000000"]])
def test_static_sizes_that_look_like_heads_or_columns(texts):
    e = Encoder([rows(*texts)])
    check_skipped([e.mean(e.hidden())])


def test_wild_values_in_padded_tokens_reach_the_results_as_in_ort():
    masks = [prefixes(6, 6, 2, 3)] * 5 + [prefixes(4, 2)]
    states = states_for(masks)
    for x, value in zip(states, (NAN, INF, -INF, 3e38), strict=False):
        x[1, 4] = value
    e = Encoder(masks, states)
    check_skipped([e.mean(e.hidden())])


def test_padded_queries_that_the_mask_turns_into_nan_reach_the_results_as_in_ort():
    masks = [prefixes(6, 6, 2, 3)] * 4
    biases = [np.zeros((3, 1, 6, 6), np.float32) for _ in masks]
    biases[1][1, 0, 4], biases[2][1, 0, 4, 0], biases[3][1, 0, 4, 0] = -INF, INF, NAN
    e = Encoder(masks)
    x = e.attention(e.x, lambda scores: e.added(op("Add", scores, fed(*biases))))
    check_skipped([e.mean(x)])


def test_a_wild_weight_that_only_padded_tokens_meet():
    e = Encoder()
    spare = np.full(WIDTH, NAN, np.float32)
    is_real = op("Cast", e.column(), to=9)
    check_skipped([first(e.hidden(between=lambda x: op("Where", is_real, x, spare)))])


def test_masks_and_states_that_are_broadcast_or_empty():
    masks = [prefixes(6, 2), prefixes(6, 2, 5, 1), prefixes(1, 1, 0), prefixes(4)]
    states = [random(*shape, WIDTH) for shape in ((3, 6), (1, 6), (2, 5), (0, 4))]
    e = Encoder(masks, states)
    check_skipped([op("ReduceSum", op("Mul", e.hidden(), e.column()), int64(1))])


def test_pooling_by_another_mask_keeps_its_tokens_too():
    e = Encoder([prefixes(8, 2, 3), prefixes(7, 3), prefixes(7, 1, 2, 3), prefixes(1, 1, 1)])
    x = e.hidden()
    e.mask = fed(prefixes(8, 6, 1), prefixes(7, 1, 5, 2), prefixes(7, 6), prefixes(5, 2, 4))
    check_skipped([e.mean(x)])


def test_layers_with_different_masks_keep_the_tokens_of_both():
    e = Encoder([prefixes(8, 2, 7)])
    x = e.layer(e.x, "added")
    e.mask = fed(prefixes(8, 6, 1))
    check_skipped([e.mean(e.layer(x, "chosen"))])


def quantized(e, x):
    values, scale, zero = op("DynamicQuantizeLinear", x, outputs=3)
    product = op("MatMulInteger", values, np.ones((WIDTH, WIDTH), np.int8), zero)
    return op("Mul", op("Cast", product, to=1), scale)


def shifted(e, x):
    return op("Slice", op("Pad", x, int64(0, 0, 0, 0, 1, 0)), int64(1), int64(2**40), int64(1))


def normalized(e, x):
    """0 / 0 in padded tokens."""
    x = op("Mul", x, e.column())
    return op("Div", x, op("ReduceL2", x, int64(2)))


BETWEEN_LAYERS = {
    "shared scale": quantized,
    "next token": shifted,
    "running sum": lambda e, x: op("CumSum", x, number(1, np.int64), reverse=1),
    "centred": lambda e, x: op("Sub", x, op("ReduceMean", x, int64(1))),
    "across the batch": lambda e, x: op("Sub", x, op("ReduceMax", x, int64(0))),
    "softmax of tokens": lambda e, x: op("Softmax", x, axis=1),
    "reversed": lambda e, x: op("Slice", x, int64(-1), int64(-(2**40)), int64(1), int64(-1)),
    "scaled by the mask": lambda e, x: e.attention(x, lambda s: op("Mul", s, e.keys())),
    "zero over zero": normalized,
    "root": lambda e, x: op("Sqrt", x),
    "logarithm": lambda e, x: op("Log", op("Mul", op("Abs", x), e.column())),
    "exponential": lambda e, x: op("Exp", x),
    "filled": lambda e, x: op("Where", op("Cast", e.column(), to=9), x, number(-INF)),
}
POOLINGS = {
    "plain mean": lambda e, x: op("ReduceMean", x, int64(1)),
    "last token": lambda e, x: op("Gather", x, number(-1, np.int64), axis=1),
    "chosen token": lambda e, x: op("Gather", x, fed(int64(3)), axis=1),
    "after the mask": lambda e, x: op("ReduceSum", op("Add", x, e.column()), int64(1)),
    "by its own values": lambda e, x: op("ReduceSum", op("Mul", x, op("Relu", x)), int64(1)),
    "masked logarithm": lambda e, x: e.mean(op("Log", x)),
}


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("name", BETWEEN_LAYERS)
def test_near_misses_between_layers_are_computed_in_full(name, static):
    e = Encoder(MASKS[:1] if static else MASKS)
    x = e.hidden(between=lambda x: BETWEEN_LAYERS[name](e, x))
    assert verdict([e.mean(x)]) is None
    assert verdict([x], "skip") is None


@pytest.mark.parametrize("penalty", [0, -3])
def test_one_layer_that_may_see_padding_keeps_every_token(penalty):
    e = Encoder()
    x = e.layer(e.x, "added")
    x = e.attention(x, lambda scores: e.added(scores, penalty) if penalty else scores)
    check_skipped([e.mean(x)])


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("name", POOLINGS)
def test_near_misses_of_pooling_are_computed_in_full(name, static):
    e = Encoder(MASKS[:1] if static else MASKS)
    assert verdict([POOLINGS[name](e, e.hidden())], "skip") is None


def test_skip_writes_zeros_in_padded_rows_and_changes_nothing_else():
    e = Encoder()
    x = e.hidden("fused", "fused")
    whole = Model([x, op("Softmax", e.linear(x, 3)), first(x)])
    # Had verify taken the zeros for a fault, ORT's rows would come back.
    session = on_this_cpu(whole.proto, padding="skip", verify=2)
    reference = ort_session(whole.proto)
    assert "their rows of the outputs are zeros" in str(session.report())
    for run, (feed, mask) in enumerate(zip(whole.feeds(), MASKS, strict=True)):
        got, (*by_token, pooled) = session.run(None, feed), reference.run(None, feed)
        whole.compare(got, [*(y * mask[..., None] for y in by_token), pooled], run, 1e-5)
        assert not got[0][mask == 0].any()


def test_the_report_suggests_skip_where_only_an_output_has_padded_rows():
    whole = Model([Encoder().hidden()])
    session, feed = on_this_cpu(whole.proto), next(whole.feeds())
    assert "padding=skip" in str(session.report())
    whole.compare(session.run(None, feed), ort_session(whole.proto).run(None, feed), 0, 1e-5)


def test_skip_gives_no_zeros_to_nodes_that_ort_runs():
    whole = Model([op("ReduceMean", Encoder().hidden(), int64(1))])
    options = {"left": "ReduceMean", "exclude_ops": "ReduceMean", "padding": "skip"}
    session, reference = compiled_session(whole.proto, **options), ort_session(whole.proto)
    assert "Padded" not in str(session.report())
    feed = next(whole.feeds())
    whole.compare(session.run(None, feed), reference.run(None, feed), 0, 1e-5)


def test_heads_that_a_reshape_counts_from_another_input():
    """As torch.onnx exports BERT: the states are a broadcast, and -1 stands for the heads."""
    e = Encoder()
    batch = op("Shape", e.x, end=2)
    shape = op("Concat", batch, int64(-1, WIDTH // HEADS), axis=0)
    e.mask = op("Reshape", e.mask, batch, allowzero=1)
    e.x = op("Add", e.x, fed(*states_for(MASKS[:-1]), random(1, 1, WIDTH)))
    e.heads = lambda x, perm=(0, 2, 1, 3): op(
        "Transpose", op("Reshape", e.linear(x), shape, allowzero=1), perm=perm
    )
    merged = op("Concat", batch, int64(-1), axis=0)
    e.merge = lambda x: op("Reshape", x, merged, allowzero=1)
    check_skipped([first(e.layer(e.x, "added"))])


def test_heads_that_are_joined_by_the_shape_of_the_states():
    """The mask may still broadcast the batch, if there are no tokens."""
    masks = [*MASKS, prefixes(6, 4), prefixes(0), prefixes(0, 0, 0)]
    states = [*states_for(MASKS), *(random(*shape, WIDTH) for shape in ((3, 6), (1, 0), (1, 0)))]
    e = Encoder(masks, states)
    shape = op("Concat", op("Shape", e.x, end=2), int64(WIDTH), axis=0)
    e.merge = lambda x: op("Reshape", x, shape, allowzero=1)
    check_skipped([op("ReduceSum", op("Mul", e.hidden(), e.column()), int64(1))])


def test_attention_operators_whose_operands_have_a_bias():
    e = Encoder()
    mask, attributes = op("Cast", e.mask, to=6), {"mask_filter_value": float(LOWEST), **MICROSOFT}
    inputs = [e.linear(e.x) for _ in "qkv"]
    x = op("MultiHeadAttention", *inputs, None, mask, num_heads=HEADS, **attributes)
    pairs = op("Mul", e.keys(), op("Unsqueeze", op("Mul", e.mask, number(0)), int64(1, 3)))
    seen = op("Cast", op("Add", pairs, e.keys()), to=9)
    x = e.merge(op("Transpose", op("Attention", *map(e.heads, [x] * 3), seen), perm=[0, 2, 1, 3]))
    check_skipped([e.mean(x)])


def test_a_fixed_scale_shares_nothing_between_tokens():
    e = Encoder()
    zero, weights = number(120, np.uint8), np.eye(WIDTH, dtype=np.int8)
    values = op("QuantizeLinear", e.x, number(1 / 32), zero)
    x = op("Mul", op("Cast", op("MatMulInteger", values, weights, zero), to=1), number(1 / 32))
    check_skipped([e.mean(e.layer(x, "added"))])
