"""The Attention operator."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.compilers.embedded.expressions import (
    NAN,
    Model,
    calls,
    check,
    check_errors,
    dynamic,
    fed,
    follows_recent_ort,
    on_this_cpu,
    op,
    printed,
    refusals,
)
from tests.support import int64, ort_session, provider_session, random

LOWEST = np.finfo(np.float32).min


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
def test_a_large_node_that_shows_its_scores_stays_on_ort():
    q = fed((10, 2, 128, 32))
    whole = Model(op("Attention", q, q, q, qk_matmul_output_mode=1, outputs=4))
    report = provider_session(whole.proto, placement="auto").report()
    assert [node.op_type for node in report.left_on_ort] == ["Attention"]


@follows_recent_ort
def test_the_operator_rejects_what_ort_rejects():
    q, k = fed((1, 2, 3, 4), (2, 2, 3, 4), (1, 2, 0, 4), (1, 2, 3, 4)), fed((1, 2, 5, 4))
    check_errors(op("Attention", q, k, k, dynamic((3, 5), (3, 5), (0, 5), (3, 4))))


def test_the_operator_is_left_for_ort_to_expand_from_opset_25():
    q = fed((1, 2, 3, 4))
    assert "opset 25" in refusals([op("Attention", q, q, q)], opset=25)[0]


@follows_recent_ort
def test_a_long_causal_sequence_has_no_mask():
    q = fed((1, 2, 4096, 8))
    result = op("Attention", q, q, q, is_causal=1)
    text = printed([result])
    assert "causal = True" in text
    assert "score_mod" not in text
    # The one loop puts the heads in the output's order.
    assert (text.count("  loop "), text.count("  call ")) == (1, 1)
    check([result])


@follows_recent_ort
def test_blocks_above_the_diagonal_are_never_read():
    """Reading the later values would turn every result into NaN, as zero times NaN."""
    q, v = random(1, 1, 1024, 8), random(1, 1, 1024, 8, seed=1)
    spoiled = v.copy()
    spoiled[:, :, 640:] = NAN
    whole = Model([op("Attention", fed(q), fed(q), fed(v, spoiled), is_causal=1)])
    session = on_this_cpu(whole.proto)
    (wanted,), (got,) = (session.run(None, feed) for feed in whole.feeds())
    np.testing.assert_array_equal(got[:, :, :512], wanted[:, :, :512])
    assert np.isnan(got[:, :, 640:]).all()


@follows_recent_ort
def test_heads_too_wide_for_the_kernel_are_not_fused():
    q, k = fed((2, 4, 5, 264), (2, 4, 1, 264)), fed((2, 2, 7, 264))
    mask = fed(random(5, 7) > 0.5, random(1, 7) > 0)
    results = [op("Attention", q, k, k, mask, is_causal=1, softcap=3.0)]
    results.append(op("Attention", q, k, k, None, None, None, fed(int64(7, 3), int64(0, 1))))
    assert calls(results, "attention") == 0
    check(results)


@follows_recent_ort
def test_a_float16_past_stays_narrow():
    q, past = (fed(random(1, 2, n, 8, dtype=np.float16)) for n in (3, 70))
    results = op("Attention", q, q, q, None, past, past, is_causal=1, outputs=3)
    assert calls(results, "f16_attention") == 1
    check(results, tolerance=2e-3)


@follows_recent_ort
@pytest.mark.parametrize(("size", "kernels"), [(32, 1), (264, 0)])
def test_float16_keys_and_values_stay_narrow(size, kernels):
    q, k = (fed(random(2, *sizes, size, dtype=np.float16) / 2) for sizes in ((4, 1), (2, 70)))
    results = [op("Attention", q, k, op("Identity", k))]
    assert calls(results, "f16_attention") == kernels
    check(results, tolerance=2e-3)


@follows_recent_ort
def test_a_bfloat16_past_stays_narrow():
    """ORT has no such kernel, so float32 is the reference."""
    q, past = fed((1, 2, 1, 8), (1, 2, 20, 8)), fed((1, 2, 70, 8))

    def attend(dtype):
        x, old = (op("Cast", y, to=dtype) for y in (q, past))
        result, *_ = op("Attention", x, x, x, None, old, old, is_causal=1, outputs=3)
        return Model([op("Cast", result, to=TensorProto.FLOAT)])

    narrow, wide = attend(TensorProto.BFLOAT16), attend(TensorProto.FLOAT)
    sessions = on_this_cpu(narrow.proto), ort_session(wide.proto)
    assert calls(narrow.results, "bf16_attention") == 1
    for run, feed in enumerate(wide.feeds()):
        wide.compare(*(session.run(None, feed) for session in sessions), run, 2e-2)
