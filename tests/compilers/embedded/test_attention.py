"""The fused attention kernel, what only looks like its pattern, and the Attention operator."""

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
    check_errors,
    dynamic,
    fed,
    follows_recent_ort,
    number,
    on_this_cpu,
    op,
    refusals,
)
from tests.support import int64, random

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
    results = [
        attend(scores_of(*x[:2]), x[2]) for x in (operands(1, 1), operands(17, 5), operands(33, 48))
    ]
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


@pytest.mark.parametrize("opset", [23, 24])
@follows_recent_ort
def test_the_operator_is_fused(opset):
    lengths = [(2, 9, 9), (1, 1, 5), (3, 4, 2), (2, 1, 3)]
    q, k, v = (
        fed(*((n[0], heads, n[axis], 8) for n in lengths))
        for heads, axis in ((4, 1), (2, 2), (2, 2))
    )
    flat = [fed(*((n[0], n[axis], 24) for n in lengths)) for axis in (1, 2, 2)]
    past = fed(*((n[0], 2, 3 * (n[0] - 1), 8) for n in lengths))
    flags = [random(*n[1:]) > 0.3 for n in lengths]
    added = fed(*(np.where(flag, 1, LOWEST).astype(np.float32) for flag in flags))
    results = [
        op("Attention", q, k, v),
        op("Attention", q, k, v, fed(*flags), is_causal=1),
        op("Attention", q, k, v, added, scale=0.2, softcap=1.5),
        op("Attention", *flat, q_num_heads=3, kv_num_heads=3, is_causal=1),
    ]
    if opset >= 24:
        used = fed(int64(9, 4), int64(3), int64(2, 0, 1), int64(1, 3))
        results.append(op("Attention", q, k, v, None, None, None, used, is_causal=1))
    cached = op("Attention", q, k, v, None, past, past, is_causal=1, outputs=3)
    assert calls([*results, *cached], "attention", opset) == len(results) + 1
    check([*results, *cached], opset=opset)


@follows_recent_ort
def test_the_operator_shows_its_scores():
    q, mask = fed((1, 2, 5, 4)), fed((5, 5))
    results = []
    for mode in range(4):
        settings = {"qk_matmul_output_mode": mode, "softcap": 2.0}
        results += op("Attention", q, q, q, mask, outputs=4, **settings)[::3]
    check(results)


@follows_recent_ort
def test_the_operator_rejects_what_ort_rejects():
    q, k = fed((1, 2, 3, 4), (2, 2, 3, 4), (1, 2, 0, 4), (1, 2, 3, 4)), fed((1, 2, 5, 4))
    check_errors(op("Attention", q, k, k, dynamic((3, 5), (3, 5), (0, 5), (3, 4))))


def test_the_operator_is_left_for_ort_to_expand_from_opset_25():
    q = fed((1, 2, 3, 4))
    assert "opset 25" in refusals([op("Attention", q, q, q)], opset=25)[0]


def test_rotary_embeddings():
    cos, sin = random(12, 4), random(12, 4, seed=1)
    positions = fed(int64(3, 0, 11).reshape(1, 3), int64(5, 6).reshape(2, 1))
    x, flat = fed((1, 2, 3, 8), (2, 2, 1, 8)), fed((1, 3, 24), (2, 1, 24))
    tables = fed((1, 3, 4), (2, 1, 4))
    partly = {"num_heads": 2, "rotary_embedding_dim": 8}
    check(
        [
            op("RotaryEmbedding", x, cos, sin, positions),
            op("RotaryEmbedding", x, tables, tables, interleaved=1),
            op("RotaryEmbedding", flat, cos, sin, positions, **partly),
            op("RotaryEmbedding", flat, positions, cos, sin, domain="com.microsoft"),
            op("RotaryEmbedding", x, fed(int64(9), int64(0)), cos, sin, domain="com.microsoft"),
        ]
    )
    outside = fed(*(int64(0, 1, last).reshape(1, 3) for last in (2, 12, -1)))
    check_errors(op("RotaryEmbedding", fed((1, 2, 3, 8)), cos, sin, outside))


def test_long_sequences_gather_heads_that_lie_side_by_side(machine):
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
