"""GroupQueryAttention against ONNX Runtime, with a cache that grows and one that is shared."""

import numpy as np
import onnx
import onnxruntime
import pytest

from omep.compilers.embedded.pipeline import generate
from omep.compilers.embedded.target import Target
from omep.graph.onnx_io import from_model
from omep.native.cpu import named_cpu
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
)
from tests.support import int64, ort_session, random

pytestmark = follows_recent_ort

AVX2 = Target.for_cpu(named_cpu("avx2"), {})
#: New tokens, rows of the past, and each sequence's length afterwards.
PROMPTS = [(1, 0, [1]), (5, 0, [5, 2]), (70, 0, [70, 33, 1]), (19, 40, [19, 19]), (150, 0, [150])]
TOKENS = [(1, 6, [7]), (1, 80, [64, 3, 65]), (1, 700, [701, 300]), (1, 9, [9])]
CONTINUATIONS = [(2, 3, [5]), (4, 300, [270]), (8, 64, [72]), (16, 99, [90]), (37, 100, [137])]
RUNS = PROMPTS + TOKENS + CONTINUATIONS


def int32(*values):
    return np.array(values, np.int32)


class Layer:
    """Makes nodes that share their lengths, as the layers of a model do."""

    def __init__(self, runs=RUNS, dtype=np.float32):
        self.runs, self.dtype, self.seed = runs, dtype, 0
        self.totals = [max(new, *lengths) for new, _, lengths in runs]
        self.seqlens = dynamic(*(int32(*lengths) - 1 for *_, lengths in runs))
        self.total = fed(*(int32(total) for total in self.totals))

    def each(self, shape):
        """An input, from a function of the batch, the new tokens, the past and the total."""
        self.seed += 1
        sizes = (
            (len(n), new, past, t) for (new, past, n), t in zip(self.runs, self.totals, strict=True)
        )
        return fed(*(random(*shape(*size), seed=self.seed, dtype=self.dtype) for size in sizes))

    def __call__(self, heads, shared, size, *extra, packed=False, rotated=0, past=True, **settings):
        counts = [heads + 2 * shared] if packed else [heads, shared, shared]
        qkv = [self.each(lambda b, s, *_, n=n: (b, s, n * size)) for n in counts]
        pasts = [self.each(lambda b, s, p, t: (b, shared, p, size)) if past else None for _ in "kv"]
        angles = random(720, rotated // 2)
        tables = [f(angles).astype(self.dtype) if rotated else None for f in (np.cos, np.sin)]
        operands = *qkv, *[None] * (3 - len(qkv)), *pasts, self.seqlens, self.total, *tables, *extra
        settings |= {"num_heads": heads, "kv_num_heads": shared, "do_rotary": int(rotated > 0)}
        return op("GroupQueryAttention", *operands, outputs=3, domain="com.microsoft", **settings)


def test_prompts_tokens_and_continuations(machine):
    layer = Layer()
    bias = layer.each(lambda b, s, p, total: (b, 1, s, total))
    results = [
        *layer(3, 1, 64, packed=True, rotated=64),
        *layer(8, 1, 24, None, bias, local_window_size=21, scale=0.3),
        *layer(2, 2, 96, None, None, fed((2,)), rotated=48, rotary_interleaved=1, softcap=2.0),
    ]
    assert calls(results, "attention") == 3
    check(results, machine=machine)


def test_the_other_settings():
    layer = Layer()
    ids = fed(*(abs(random(len(n), new) * 50).astype(np.int64) for new, _, n in RUNS))
    bias = layer.each(lambda b, s, p, total: (1, 4, s, total))
    check(
        [
            *layer(4, 2, 32, ids, rotated=16),
            *layer(4, 2, 8, None, bias, smooth_softmax=1),
            *layer(2, 1, 256, packed=True, local_window_size=1),
            *layer(2, 1, 16, causal=0),
            *layer(2, 1, 16, local_window_size=7, softcap=5.0),
            *Layer([(5, 0, [5, 2]), (1, 0, [1])])(4, 2, 16, rotated=16, past=False),
        ]
    )


def test_heads_too_wide_for_the_kernel():
    layer = Layer([PROMPTS[1], TOKENS[1], CONTINUATIONS[0]])
    results = layer(4, 2, 272, None, None, fed((4,)), local_window_size=3, rotated=32)
    assert calls(results, "attention") == 0
    check(results)


def test_a_layer_that_only_reads_a_cache():
    q, own, past = fed((1, 2, 32), (1, 1, 32)), dynamic((1, 0, 16)), fed((1, 1, 6, 16))
    operands = q, own, own, past, past, fed(int32(4)), fed(int32(5)), *[random(8, 8)] * 2
    settings = {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1, "domain": "com.microsoft"}
    check(op("GroupQueryAttention", *operands, outputs=3, **settings))


def test_a_float16_cache_stays_narrow(machine):
    results = Layer(dtype=np.float16)(6, 2, 48, packed=True, rotated=32)

    def typed(proto):
        for output in proto.graph.output:
            output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
        assert {"f16_attention", "update"} == generate(from_model(proto), AVX2).kernels.keys()
        return machine(proto)

    check(results, machine=typed, tolerance=4e-3)


def test_a_further_layer_adds_one_loop_and_three_calls():
    layer = Layer([(3, 0, [3])])
    first = layer(9, 3, 64, packed=True, rotated=64)
    qkv, _, _, *pasts = first[0].call.operands[:5]
    pasts = [fed(*past.examples) for past in pasts]
    operands = op("Identity", qkv), None, None, *pasts, *first[0].call.operands[5:]
    second = op("GroupQueryAttention", *operands, outputs=3, **first[0].call.attributes)
    one, two = printed(first), printed([*first, *second])
    added = [two.count(start) - one.count(start) for start in ("  loop ", "  call ", "  read\n")]
    assert added == [1, 3, 0]


def generations(whole, shape, dtype=np.float32):
    """Our outputs and ORT's for each run, with one buffer bound as each past and its present.

    Its unused rows hold NaN, which a copy would clear, and a kernel must not read.
    """
    _, *pasts = (x.name for x in whole.proto.graph.input[:3])
    result, *presents = (x.name for x in whole.proto.graph.output)

    def steps(session):
        caches = [np.full(shape, NAN, dtype) for _ in presents]
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(cache) for cache in caches]
        for feed in whole.feeds():
            binding = session.io_binding()
            for name in feed.keys() - pasts:
                binding.bind_cpu_input(name, feed[name])
            binding.bind_output(result)
            for past, present, value in zip(pasts, presents, values, strict=True):
                binding.bind_ortvalue_input(past, value)
                binding.bind_ortvalue_output(present, value)
            session.run_with_iobinding(binding)
            yield binding.copy_outputs_to_cpu()

    return zip(steps(on_this_cpu(whole.proto)), steps(ort_session(whole.proto)), strict=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 4e-3)])
def test_a_shared_cache_gets_only_its_new_rows(dtype, tolerance):
    runs = [(20, 100, [20]), (1, 100, [21]), (50, 100, [71]), (1, 100, [72]), (3, 100, [30])]
    whole = Model(Layer(runs, dtype)(4, 2, 16, packed=True, rotated=16))
    for run, (got, wanted) in enumerate(generations(whole, (1, 2, 100, 16), dtype)):
        assert np.isnan(got[1][:, :, 72:]).all()
        assert np.isfinite(got[0]).all()
        whole.compare(got, wanted, run, tolerance)


SLIDING = {"packed": True, "rotated": 16, "local_window_size": 5, "sliding_window_cache": 1}


def in_use(outputs, lengths):
    """Without the rows of a sliding cache that the operator leaves unspecified."""
    result, *caches = outputs
    capacity, window = caches[0].shape[2], SLIDING["local_window_size"]
    held = [
        n if n <= capacity else window + (n - window) % (capacity - window + 1) for n in lengths
    ]
    is_used = np.arange(capacity)[:, None] < np.reshape(held, (-1, 1, 1, 1))
    return [result, *(np.where(is_used, cache, 0) for cache in caches)]


@pytest.mark.parametrize("capacity", [5, 8])
def test_a_shared_sliding_cache_evicts_in_place(capacity):
    counts = [3, *[1] * 11, 2, 2, 2, 20, 1, 4]
    runs = [(new, capacity, [end]) for new, end in zip(counts, np.cumsum(counts), strict=True)]
    runs += [(30, capacity, [30]), (1, capacity, [31])]
    whole = Model(Layer(runs)(4, 2, 16, **SLIDING))
    for run, pair in enumerate(generations(whole, (1, 2, capacity, 16))):
        assert run > 1 or np.isnan(pair[0][1][:, :, 4:]).all()
        whole.compare(*(in_use(outputs, runs[run][2]) for outputs in pair), run, 1e-5)


@pytest.mark.parametrize("size", [16, 272])
def test_a_sliding_cache_that_is_copied(size):
    runs = [(1, 7, [3, 8, 7, 500]), (4, 6, [4, 4]), (9, 6, [9, 9]), (3, 7, [7]), (3, 7, [9])]
    whole = Model(Layer(runs)(2, 1, size, **SLIDING))
    sessions = on_this_cpu(whole.proto), ort_session(whole.proto)
    for run, feed in enumerate(whole.feeds()):
        whole.compare(*(in_use(s.run(None, feed), runs[run][2]) for s in sessions), run, 1e-5)


def test_bad_lengths_for_a_sliding_cache_raise():
    runs = [(1, 5, [9]), (1, 4, [9]), (1, 5, [0]), (3, 5, [3, 2]), (1, 5, [721])]
    check_errors(Layer(runs)(2, 1, 16, **SLIDING)[0])


def test_bad_lengths_and_positions_raise():
    #: Batch, new tokens, past, seqlens_k, total and the last position.
    runs = [
        (1, 2, 6, [3], 4, 1),
        *((1, 1, 6, [length], 4, 0) for length in (6, 2**31 - 1, -1, -(2**31))),
        *((1, 2, 6, [3], total, 0) for total in (0, -5, 1, 7, 9, 2**31 - 1)),
        *((1, 2, 6, [3], 4, position) for position in (-1, 12, 2**62)),
        (1, 2, 6, [1], 2, 11),
        (1, 3, 6, [1], 4, 0),
        (1, 1, 20, [14], 15, 0),
        (2, 2, 6, [3, 3], 4, 0),
        (2, 1, 6, [3], 4, 0),
    ]
    qkv = fed(*((batch, new, 48) for batch, new, *_ in runs))
    past = fed(*((batch, 1, rows, 16) for batch, _, rows, *_ in runs))
    seqlens, total = fed(*(int32(*run[3]) for run in runs)), fed(*(int32(run[4]) for run in runs))
    ids = fed(*(np.tile(int64(run[5]), run[:2]) for run in runs))
    operands = qkv, None, None, past, past, seqlens, total, *[random(12, 8)] * 2, ids
    settings = {"num_heads": 1, "kv_num_heads": 1, "do_rotary": 1, "domain": "com.microsoft"}
    check_errors(op("GroupQueryAttention", *operands, outputs=3, **settings)[0])
