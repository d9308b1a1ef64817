from collections import Counter

import numpy as np
import pytest

from omep.compilers.embedded.ir.steps import MatMul
from omep.compilers.embedded.pipeline import stages
from omep.compilers.embedded.rewrites.drop_unread_rows import drop_unread_rows
from omep.compilers.embedded.target import Target
from omep.graph import symbolic as sym
from omep.graph.onnx_io import from_model
from omep.native.cpu import named_cpu
from tests.compilers.embedded.expressions import (
    Model,
    check,
    check_errors,
    fed,
    number,
    op,
    size_of,
)
from tests.support import int64, integers, random

TARGET = Target.for_cpu(named_cpu("avx2"), {})
END = 2**63 - 1


def tokens():
    return fed((2, 9, 16), (3, 2, 16), (1, 5, 16))


def dense(x, seed=0):
    return op("Add", op("MatMul", x, random(16, 16, seed=seed) / 4), random(16))


def row(x, index=0, axis=1):
    return op("Gather", x, number(index, np.int64), axis=axis)


def rows(x, start, end, axis=1, step=1):
    return op("Slice", x, int64(start), int64(end), int64(axis), int64(step))


def repeated(*results):
    """The types of the model's nodes that now also run on few rows."""
    graph = from_model(Model(results).proto)
    before, after = (
        Counter(n.op_type for n in g.nodes) for g in (graph, drop_unread_rows(graph, TARGET))
    )
    return set(after - before) - {"Shape", "Reshape", "TakeRows", "ReshapeRows"}


def layer(x, mask):
    """Attention as exporters spell it, and a normalization."""

    def heads(seed, *order):
        return op("Transpose", op("Reshape", dense(x, seed), int64(0, 0, 2, 8)), perm=order)

    scores = op("MatMul", heads(1, 0, 2, 1, 3), heads(2, 0, 2, 3, 1))
    mixed = op("MatMul", op("Softmax", op("Add", scores, mask)), heads(3, 0, 2, 1, 3))
    joined = op("Reshape", op("Transpose", mixed, perm=(0, 2, 1, 3)), op("Shape", x))
    return op("LayerNormalization", op("Add", dense(joined), x), random(16))


def flattened(x):
    """As GPT-2 does it: the sequences lie end to end in one matrix."""
    product = op("Gemm", op("Reshape", x, int64(-1, 16)), random(16, 16), random(16))
    return op("Reshape", op("Tanh", product), op("Shape", x))


def attention(x, *mask, **attributes):
    q, k, v = (dense(x, seed) for seed in range(3))
    return op("Attention", q, k, v, *mask, q_num_heads=2, kv_num_heads=2, **attributes)


def multiplications(result):
    programs = stages(from_model(Model([result]).proto), TARGET)
    steps = next(program for name, program in programs if name == "remove_dead_steps").steps
    return sum(sym.hint(step.multiplications) for step in steps if isinstance(step, MatMul))


def test_only_keys_and_values_are_computed_for_all_tokens():
    length, projection = 40, 16 * 16
    result = row(layer(fed((1, length, 16)), fed((1, 1, length, length))))
    assert multiplications(result) == (2 * length + 2) * projection + 2 * length * 16


def test_slices_move_up_through_row_wise_steps():
    x = tokens()
    # A mask's queries and a residual's tokens may turn out to be broadcast.
    mask = fed((2, 1, 9, 9), (3, 1, 1, 2), (1, 1, 5, 5))
    maybe_one = fed((2, 1, 16), (3, 2, 16), (1, 1, 16))
    halves = op("Split", dense(x), axis=-1, num_outputs=2, outputs=2)
    total = op("SkipLayerNormalization", dense(x), x, random(16), domain="com.microsoft")
    cases = {
        "Softmax": row(layer(layer(x, mask), mask)),
        "Transpose": rows(layer(x, mask), -1, END),
        "Gemm": rows(flattened(flattened(x)), -3, -1),
        "Tanh": row(flattened(op("CumSum", x, number(1, np.int64))), -2),
        "Mul": row(op("Mul", dense(maybe_one), dense(x)), 1),
        "Split": rows(op("Concat", *halves[::-1], rows(x, 2, 5, axis=2), axis=2), 0, 3),
        "ReduceMax": op("Gather", op("ReduceMax", dense(x), int64(-1)), int64(1), axis=-2),
        "SkipLayerNormalization": row(total),
        "Attention": row(attention(x, fed((9, 9), (2, 2), (5, 5))), 1),
        "MatMul": row(op("MatMul", x, fed((2, 16, 3), (1, 16, 3), (1, 16, 3))), -1, axis=0),
        "Neg": row(op("Neg", attention(x, is_causal=1)), -1),
    }
    for op_type, result in cases.items():
        assert op_type in repeated(result)
    assert "Attention" in repeated(cases["Neg"])
    check(cases.values())


def test_slices_move_up_through_rarer_steps():
    x, ms = tokens(), {"domain": "com.microsoft"}
    length = size_of(x, 1)
    last = op("Sub", length, int64(1))
    places = fed(
        *(integers(np.uint8, *s, bits=3).astype(np.int64) for s in ((2, 9), (3, 2), (1, 5)))
    )
    angles = random(12, 4), random(12, 4, seed=1)
    statistics = [np.abs(random(6, seed=seed)) for seed in range(4)]
    scale, zero = number(0.05), number(128, np.uint8)
    steps = op("QuantizeLinear", x, scale, zero)
    weights = integers(np.int8, 16, 16, bits=7), number(0.002), number(0, np.int8)
    cases = {
        "Exp": op("Slice", op("Exp", dense(x)), last, length, int64(1)),
        "Abs": op("Gather", op("Abs", dense(x)), last, axis=1),
        "Einsum": row(op("Einsum", x, x, equation="...qd,...kd->...qk"), 1),
        "FusedMatMul": row(op("FusedMatMul", fed((2, 16, 5)), random(16, 3), transA=1, **ms), 3),
        "RotaryEmbedding": row(op("RotaryEmbedding", dense(x), *angles, places, num_heads=2), -1),
        "ArgMax": op("Gather", op("ArgMax", dense(x), axis=2), int64(-1), axis=1),
        "CumSum": row(op("CumSum", dense(x), number(-1, np.int64))),
        "BatchNormalization": row(
            op("BatchNormalization", dense(fed((4, 6, 16))), *statistics), axis=0
        ),
        "QLinearMatMul": row(op("QLinearMatMul", steps, scale, zero, *weights, scale, zero)),
    }
    for op_type, result in cases.items():
        assert op_type in repeated(result)
    check(cases.values())


def test_slices_stop_where_rows_mix():
    x, square = tokens(), fed((2, 16, 16))
    steps, *_ = op("DynamicQuantizeLinear", dense(x), outputs=3)
    by_row = op("QuantizeLinear", dense(square), np.abs(random(16)) + 0.1, axis=1)
    mixers = [
        op("Softmax", dense(x), axis=1),
        op("CumSum", dense(x), number(1, np.int64)),
        op("LayerNormalization", dense(square), random(16, 16), axis=1),
        op("Concat", dense(x), x, axis=1),
        rows(dense(x), -1, -END, step=-1),
        op("Reshape", dense(square), int64(2, 8, 2, 16)),
        op("Reshape", dense(fed((4, 6, 16))), int64(6, 4, 16)),
        op("Transpose", dense(square), perm=(0, 2, 1)),
        attention(x, is_causal=1),
        op("Cast", steps, to=1),
        op("Cast", by_row, to=1),
    ]
    results = [row(op("Relu", op("MatMul", mixed, random(16, 16))), 1) for mixed in mixers]
    for result in results:
        assert repeated(result) <= {"Relu", "MatMul", "Cast", "Transpose", "Add"}
        assert "Relu" in repeated(result)
    hidden = dense(x)
    centred = op("Sub", hidden, op("ReduceMean", hidden, int64(1)))
    results.append(row(op("MatMul", centred, random(16, 16))))
    assert repeated(results[-1]) == {"MatMul", "Sub"}
    check(results, tolerance=1e-4)


def test_nothing_moves_if_other_rows_are_read_or_little_is_saved():
    x = tokens()
    shared = dense(x)
    last = op("Sub", size_of(x, 1), int64(2))
    for results in (
        [row(shared), shared],
        [row(shared), row(shared, 1)],
        [row(shared), op("ReduceSum", shared)],
        [rows(shared, 1, END)],
        [rows(shared, 0, 8, step=2)],
        [row(shared, axis=2)],
        [op("Gather", shared, int64(0, 1), axis=1)],
        [op("Gather", shared, last, axis=1)],
        [row(op("Exp", x))],
    ):
        assert repeated(*results) == set()


def test_narrow_types_and_empty_sequences():
    x = fed(*(random(2, length, 16).astype(np.float16) for length in (9, 0, 1)))
    steps = fed(*(integers(np.uint8, 2, length, 16) for length in (9, 1, 2)))
    results = [
        rows(op("MatMul", x, random(16, 16).astype(np.float16)), -2, END),
        rows(flattened(fed((2, 9, 16), (1, 3, 16))), 5, 7),
        row(op("MatMulInteger", steps, integers(np.int8, 16, 16, bits=7))),
    ]
    assert repeated(results[2]) == {"MatMulInteger"}
    check(results, tolerance=1e-3)


@pytest.mark.parametrize("other", [(2, 3, 16), (2, 9, 16)], ids=["index", "broadcast"])
def test_errors_in_the_dropped_rows_are_still_raised(other):
    x, y = fed((2, 5, 16), (2, 3, 16)), fed((2, 5, 16), other)
    check_errors(row(op("Add", dense(x), y), 4 if other[1] == 3 else 0))
