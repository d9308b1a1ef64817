"""Matrix products on each side of every tile edge, block edge and change of method."""

import itertools

import ml_dtypes
import numpy as np
from onnx import TensorProto

from tests.compilers.embedded.emulation import compile_for
from tests.compilers.embedded.expressions import (
    INF,
    NAN,
    Model,
    calls,
    check,
    check_errors,
    dynamic,
    fed,
    follows_recent_ort,
    op,
    printed,
)
from tests.support import random

ROWS = [*range(19), 23, 24, 25, 31, 32, 33, 36, 37, 47, 49, 63, 64, 65, 255, 256, 257, 300]
COLUMNS = [*range(10), 11, 12, 13, 15, 16, 17, 23, 24, 25, 31, 32, 33, 47, 48, 49, 64, 65, 97, 193]
DEPTHS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33, 0]

#: Rows, depth and columns: the small ones in many mixtures, and some that span several blocks.
SIZES = [
    (rows, DEPTHS[(i + 2 * j) % len(DEPTHS)], columns)
    for (i, rows), (j, columns) in itertools.product(enumerate(ROWS), enumerate(COLUMNS))
    if (i + j) % 3 == 0
]
SIZES += [(1, 530, 272), (3, 257, 4112), (5, 513, 70), (7, 1030, 130), (40, 300, 530)]
SIZES += [(1030, 20, 35), (256, 9, 257), (257, 9, 258), (300, 70, 3), (60, 600, 61)]
SIZES += [(9, 600, 5), (3, 300, 1), (50, 260, 13), (4, 1000, 2), (20, 6, 2100), (11, 8, 101)]


def with_epilogue(product, bias):
    return op("Relu", op("Add", product, bias))


def test_run_time_weights(machine):
    a, b = dynamic(*((m, k) for m, k, _ in SIZES)), dynamic(*((k, n) for _, k, n in SIZES))
    turned_a, turned_b = (dynamic(*(e.T.copy() for e in x.examples)) for x in (a, b))
    bias = dynamic(*((n,) for *_, n in SIZES))
    check(
        [
            op("MatMul", a, b),
            op("MatMul", op("Transpose", turned_a), b),
            op("Relu", op("Gemm", a, b, bias)),
            op("Relu", op("Gemm", a, turned_b, bias, transB=1, alpha=0.5)),
        ],
        machine=machine,
    )


def test_packed_weights(machine):
    results = []
    for i, columns in enumerate([1, 2, 3, 4, 5, 8, 12, 13, 16, 17, 33, 47, 48, 49, 65, 193]):
        a = fed(*((rows, DEPTHS[i % 12]) for rows in ROWS))
        weight = random(DEPTHS[i % 12], columns)
        product = op("Gemm", a, weight.T.copy(), transB=1) if i % 2 else op("MatMul", a, weight)
        results.append(with_epilogue(product, random(columns)) if i % 3 == 0 else product)
    check(results, machine=machine)


def test_narrow_layers_on_many_rows(machine):
    results = []
    for k, n in [(9, 2), (12, 4), (33, 4), (3, 8), (9, 7), (30, 12), (5, 17), (700, 24)]:
        a = fed(*((m, k) for m in (1, 8, 9, 10, 96, 97, 803)))
        results += [
            op("MatMul", a, random(k, n)),
            with_epilogue(op("MatMul", a, random(k, n)), random(n)),
        ]
    assert calls(results, "narrow_gemm") == len(results)
    check([*results[::2], op("Concat", *results[1::2], axis=1)], machine=machine)


def test_packed_weights_of_several_blocks(machine):
    def layer(depth, columns):
        a = fed(*((rows, depth) for rows in (1, 2, 25, 261 if depth < 100 else 34)))
        return with_epilogue(op("MatMul", a, random(depth, columns)), random(columns))

    check([layer(513, 210), layer(1040, 50), layer(20, 1100)], machine=machine)


def test_half_weights_are_read_narrow(machine):
    """Constant or given at run time, and stored either way round."""
    results = []
    for dtype, (k, n) in [
        (np.float16, (37, 200)),
        (ml_dtypes.bfloat16, (600, 70)),
        (np.float16, (9, 2)),
    ]:
        a, weights = fed(*((m, k) for m in (1, 2, 5, 13, 71, 300))), random(k, n).astype(dtype)
        for turned, stored in enumerate((weights, weights.T.copy())):
            # ORT's Python takes no bfloat16 array as an input.
            for source in [stored] + [fed(stored)] * (dtype == np.float16):
                wide = op("Cast", source, to=TensorProto.FLOAT)
                results.append(op("Relu", op("Gemm", a, wide, transB=turned)))
    text = printed(results)
    assert text.count("call half_gemm") + text.count("call unpacked_gemm") == len(results)
    assert "float32(" not in text
    check(results, machine=machine)


def test_float64_weights(machine):
    results = []
    for k, n in [(1, 1), (9, 3), (64, 8), (400, 13), (20, 101)]:
        a = fed(*(random(m, k, dtype=float) for m in (0, 1, 7, 50)))
        results.append(op("Gemm", a, random(k, n, dtype=float), random(n, dtype=float)))
    assert calls(results, "f64_gemm") == len(results)
    check(results, machine=machine, tolerance=1e-13)


@follows_recent_ort
def test_batches_broadcast(machine):
    a = dynamic((2, 3, 7, 5), (1, 3, 1, 9), (2, 1, 13, 4), (0, 3, 2, 2), (4, 4, 30, 33))
    b = dynamic((2, 3, 5, 17), (2, 1, 9, 16), (2, 3, 4, 1), (1, 3, 2, 2), (1, 1, 33, 50))
    heads = op("Transpose", fed((2, 7, 3, 6), (1, 1, 3, 6)), perm=[0, 2, 1, 3])
    check(
        [
            op("Tanh", op("MatMul", a, b)),
            op("MatMul", heads, random(3, 6, 10)),
            op("MatMul", heads, random(6, 10)),
            op("MatMul", random(5, 6), op("Transpose", heads, perm=[0, 1, 3, 2])),
        ],
        machine=machine,
    )


def test_vectors_other_types_and_values_that_are_not_finite():
    odd = random(5, 9)
    odd[0, 0], odd[2, 8], odd[4, 3] = NAN, INF, -INF
    whole = np.arange(-6, 6).reshape(3, 4)
    check(
        [
            op("MatMul", fed((9,)), random(9, 5)),
            op("MatMul", fed((2, 3, 9)), random(9)),
            op("MatMul", fed((9,)), fed((9,))),
            op("MatMul", fed(odd), random(9, 21)),
            op("MatMul", fed((7, 5)), odd),
            op("MatMul", fed(whole), whole.T.copy()),
            op("MatMul", fed(random(2, 3, 9, dtype=float)), random(9, 4, dtype=float)),
            op("Gemm", fed((9, 4)), random(9, 5), fed((4, 1)), transA=1, beta=2.0),
            op("Gemm", fed((4, 5)), random(5, 9), fed(odd[:4]), beta=0.0),
        ]
    )


def test_bias_activation_and_residual_need_no_loop_of_their_own():
    x = fed((2, 5, 64), (1, 3, 64))
    layer = op("Add", with_epilogue(op("MatMul", x, random(64, 64)), random(64)), x)
    assert (calls([layer], "f32_gemm"), calls([layer], "run_loop")) == (1, 0)
    check([layer])


def test_a_product_that_is_also_an_output_keeps_its_own_value():
    product = op("MatMul", fed((5, 16)), random(16, 20))
    check([product, with_epilogue(product, random(20)), op("Relu", op("Transpose", product))])


def test_sizes_that_do_not_fit():
    a, b = dynamic((2, 3, 4), (2, 3, 5), (2, 3, 4)), dynamic((2, 4, 6), (2, 4, 6), (3, 4, 6))
    check_errors(op("MatMul", a, b))


def test_kernels_build_for_avx512_on_any_host(tmp_path):
    q = fed((1, 4, 8), (2, 9, 8))
    weights = op("Softmax", op("MatMul", q, op("Transpose", q, perm=[0, 2, 1])))
    layer = op("Gelu", op("MatMul", op("MatMul", weights, q), random(8, 80)))
    *_, manifest = compile_for("avx512", Model([layer]).proto, tmp_path)
    assert {"attention", "f32_gemm"} <= set(manifest.details["kernels"])
    assert (tmp_path / manifest.library).stat().st_size


def test_a_few_rows_stream_several_panels(machine):
    a = fed(*((rows, 900) for rows in range(1, 8)))
    check([with_epilogue(op("MatMul", a, random(900, 613)), random(613))], machine=machine)


def test_only_weights_that_outgrow_the_caches_are_fetched_ahead_for_one_tile():
    a = fed((4, 1024))
    assert "is_cached" in printed([op("MatMul", a, random(1024, 1024))])
    assert "is_cached" not in printed([op("MatMul", a, random(1024, 4096))])
