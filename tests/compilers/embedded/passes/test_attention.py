"""The fused attention kernel from MatMul and Softmax, and what only looks like that."""

import numpy as np
import pytest

from omep.native.cpu import host_cpu
from omep.planning.tuning import trial
from tests.compilers.embedded.doubles import bf16_double
from tests.compilers.embedded.expressions import (
    INF,
    NAN,
    calls,
    check,
    dynamic,
    fed,
    number,
    on_this_cpu,
    op,
    printed,
)
from tests.support import random

LOWEST = np.finfo(np.float32).min
#: Queries and keys: one query at a time, and blocks of them, with one block of keys and several.
LENGTHS = [(1, 1), (1, 7), (1, 512), (2, 513), (1, 1030), (3, 5), (4, 4), (5, 3), (7, 128)]
LENGTHS += [(8, 129), (9, 17), (15, 6), (16, 8), (17, 9), (33, 257), (47, 2), (49, 13), (65, 1)]
LENGTHS += [(97, 31), (0, 3), (3, 0)]


def scores_of(q, k):
    rank = len(k.declared)
    turned = op("Transpose", k, perm=[*range(rank - 2), rank - 1, rank - 2])
    return op("Mul", op("MatMul", q, turned), number(0.35))


def attend(scores, v, guard=None):
    weights = op("Softmax", scores)
    if guard is not None:
        weights = op("Where", op("IsNaN", weights), number(guard), weights)
    return op("MatMul", weights, v)


def operands(size, value_size, lengths=LENGTHS):
    q = fed(*((2, queries, size) for queries, _ in lengths))
    return q, *(fed(*((2, keys, width) for _, keys in lengths)) for width in (size, value_size))


def masks():
    """The first query sees no key, and the last sees only the last."""
    for lengths in LENGTHS:
        mask = random(*lengths) > -0.5
        mask[-1:] = np.arange(lengths[1]) == lengths[1] - 1
        mask[:1] &= lengths[0] == 1
        yield mask


def test_every_tile_edge_and_kind_of_mask(machine):
    (q, k, v), mask = operands(8, 13), dynamic(*masks())
    padding = fed(*((2, 1, keys) for _, keys in LENGTHS))
    bias = op("Where", mask, number(0), number(LOWEST))
    heads = (operands(*sizes) for sizes in ((1, 2), (2, 1), (17, 5), (33, 48)))
    results = [attend(scores_of(*x[:2]), x[2]) for x in heads]
    results += [
        attend(op("Add", scores_of(q, k), padding), v),
        attend(op("Add", scores_of(q, k), bias), v),
        attend(op("Where", mask, scores_of(q, k), number(-INF)), v),
        attend(op("Where", mask, scores_of(q, k), number(-INF)), v, guard=0),
    ]
    assert calls(results, "attention") == len(results)
    check(results, machine=machine)


def test_batches_queries_and_keys_broadcast_at_run_time():
    q = fed((2, 3, 9, 8), (1, 3, 9, 8), (1, 1, 1, 8), (1, 1, 1, 8), (0, 3, 2, 8))
    k = fed((2, 3, 6, 8), (2, 1, 6, 8), (1, 1, 6, 8), (1, 1, 1, 8), (1, 1, 2, 8))
    mask = dynamic((1, 1, 9, 6), (2, 1, 1, 6), (2, 1, 5, 1), (1, 3, 7, 4), (1, 1, 1, 1))
    v = fed((2, 3, 6, 4), (1, 1, 6, 4), (1, 3, 6, 4), (2, 1, 4, 4), (1, 1, 2, 4))
    result = attend(op("Add", scores_of(q, k), mask), v)
    assert calls([result], "attention") == 1
    check([result])


def test_values_that_are_not_finite_or_far_apart():
    def spoiled(shape, value):
        array = random(*shape, seed=1)
        array[0, -1, 2] = value
        return array

    plain = random(2, 20, 8)
    q = fed(spoiled((2, 9, 8), NAN), (2, 9, 8), (2, 1, 8), (2, 9, 8), 8 * random(2, 9, 8))
    k = fed(plain, spoiled((2, 20, 8), NAN), spoiled((2, 20, 8), INF), plain, plain)
    v = fed(plain, plain, plain, spoiled((2, 20, 8), INF), plain)
    results = [attend(scores_of(q, k), v), attend(scores_of(q, k), v, guard=0)]
    assert calls(results, "attention") == 2
    check(results)


def test_near_misses_are_not_fused():
    q, k, v = operands(8, 8, [(9, 9), (2, 2)])
    weights, scores = op("Softmax", scores_of(q, k)), scores_of(q, k)
    wide = operands(260, 4, [(3, 5)])
    results = [
        *(weights, op("MatMul", weights, v)),
        *(scores, attend(scores, v)),
        op("MatMul", op("Softmax", scores_of(q, k), axis=1), v),
        op("MatMul", op("Transpose", op("Softmax", scores_of(q, k)), perm=[0, 2, 1]), v),
        attend(scores_of(q, k), v, guard=1),
        attend(scores_of(*wide[:2]), wide[2]),
    ]
    assert calls(results, "attention") == 0
    check(results)


def test_long_sequences_pack_heads_that_lie_side_by_side(machine):
    """From 384 queries on, the kernel copies each head's keys and values together."""
    q, k, v = (fed((2, 383, 3, size), (1, 401, 3, size)) for size in (10, 10, 7))
    q, v = (op("Transpose", x, perm=[0, 2, 1, 3]) for x in (q, v))
    result = attend(op("MatMul", q, op("Transpose", k, perm=[0, 2, 3, 1])), v)
    assert calls([result], "attention") == 1
    check([result], machine=machine)


def test_blocks_of_keys_that_no_query_sees(machine):
    """They are passed over, first, last or between others, unless a value is not finite."""
    q, k, v = (random(2, 300, 8, seed=seed) for seed in range(3))
    faulty = v.copy()
    faulty[0, 299, 1], faulty[1, 150, 2] = INF, NAN
    distances = np.arange(300)[:, None] - np.arange(300)
    windows = [distances >= 0, abs(distances) < 20, abs(distances - 150) > 140]
    scores = op("Where", fed(*windows, windows[0]), scores_of(fed(q), fed(k)), number(-INF))
    check([attend(scores, fed(v, v, v, faulty))], machine=machine)


@pytest.mark.parametrize("geometry", ["8x16", "16x32"])
def test_bf16_comes_close_at_every_edge(geometry):
    """The dot-product instruction is emulated, unless the host has it."""

    def in_bf16(proto):
        with trial((("geometry", geometry),)), bf16_double():
            return on_this_cpu(proto, precision="bf16")

    (q, k, v), mask = operands(8, 13), dynamic(*masks())
    results = [attend(scores_of(*x[:2]), x[2]) for x in (operands(1, 1), operands(17, 48))]
    results.append(attend(op("Where", mask, scores_of(q, k), number(-INF)), v))
    check(results, machine=in_bf16, tolerance=1e-2)
    if not host_cpu().has_amx:
        with pytest.raises(AssertionError, match="Not equal"):
            check(results, machine=in_bf16, tolerance=1e-4)


def test_keys_and_values_that_are_stored_transposed(machine):
    lengths = [(1, 1), (1, 300), (4, 1500), (2, 9), (7, 65), (40, 70)]
    q, _, v = operands(20, 7, lengths)
    k, turned = (fed(*((2, size, keys) for _, keys in lengths)) for size in (20, 7))
    values = op("Transpose", turned, perm=[0, 2, 1])
    results = [attend(op("Mul", op("MatMul", q, k), number(0.2)), x) for x in (v, values)]
    text = printed(results)
    assert (text.count("  loop "), text.count("  call "), calls(results, "attention")) == (0, 2, 2)
    check(results, machine=machine)


def test_a_few_queries_read_every_key_of_every_stream_and_block(machine):
    """With 16 heads no cache is cut into spans, so the longest ones take several blocks."""
    lengths = [(1, 64), (1, 65), (2, 66), (3, 67), (4, 131), (5, 1300), (7, 70), (1, 6200)]
    q = fed(*((16, queries, 35) for queries, _ in lengths))
    rows = fed(*((16, keys, 35) for _, keys in lengths))
    columns = op("Transpose", fed(*((16, 35, keys) for _, keys in lengths)), perm=[0, 2, 1])
    results = []
    for k, v in (rows, rows), (rows, columns), (columns, rows):
        scores = op("MatMul", q, op("Transpose", k, perm=[0, 2, 1]))
        results.append(attend(op("Mul", scores, number(0.2)), v))
    assert (calls(results, "attention"), calls(results, "transpose")) == (3, 0)
    check(results, machine=machine)


def test_keys_and_values_of_half_floats_are_read_as_stored(machine):
    def halves(shapes):
        return fed(*(random(*shape, dtype=np.float16) for shape in shapes))

    lengths = [(1, 1), (1, 67), (3, 300), (40, 70)]
    q = halves((2, queries, 20) for queries, _ in lengths)
    k, v = (halves((2, keys, size) for _, keys in lengths) for size in (20, 9))
    turned = halves((2, 20, keys) for _, keys in lengths)
    narrow = attend(op("MatMul", q, op("Transpose", k, perm=[0, 2, 1])), v)
    assert (calls([narrow], "f16_attention"), calls([narrow], "run_loop")) == (1, 2)
    # The kernel reads transposed keys only as float32, and both operands in one type.
    wide = attend(op("MatMul", q, turned), v)
    assert calls([wide], "attention") == 1
    check([narrow, wide], machine=machine, tolerance=2e-3)


def test_the_pass_raises_the_pattern_to_one_step():
    q, k, v = operands(8, 8, [(9, 9)])
    text = printed([attend(op("Add", scores_of(q, k), fed((9, 9))), v, guard=0)], "raise_attention")
    assert "  attention\n" in text
    assert "score_mod = add(tile, in2[" in text
    assert "nan_is_zero = True" in text
    assert "matmul" not in text


def test_heads_of_one_element_stay_loops():
    q, k, v = operands(1, 1)
    result = attend(scores_of(q, k), v)
    assert calls([result], "attention") == 0
    check([result])


def test_scores_that_may_serve_any_number_of_heads_are_fused():
    result = attend(scores_of(fed((1, 50, 8)), fed((1, 20, 8))), fed((1, 20, 4), (3, 20, 4)))
    assert calls([result], "attention") == 1
    check([result])


def test_weights_that_several_heads_share_are_computed_once():
    mask = fed((1, 50, 20), (10, 50, 20))
    plain, masked = (scores_of(fed((1, 50, 8)), fed((1, 20, 8))) for _ in range(2))
    results = [attend(x, fed((10, 20, 4))) for x in (plain, op("Add", masked, mask))]
    assert calls(results, "attention") == 0
    check(results)
