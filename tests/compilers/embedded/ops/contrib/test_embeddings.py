"""EmbedLayerNormalization and its quantized form."""

import functools

import numpy as np

from tests.compilers.embedded.expressions import (
    check,
    check_errors,
    dynamic,
    fed,
    follows_recent_ort,
    number,
    op,
)
from tests.support import integers, random

pytestmark = follows_recent_ort

contrib = functools.partial(op, domain="com.microsoft")
#: Of words, positions, segments, gamma and beta.
SHAPES = [(30, 20), (6, 20), (2, 20), (20,), (20,)]
FLOATS = [random(*shape, seed=seed) for seed, shape in enumerate(SHAPES)]


def ids(*examples):
    return dynamic(*(np.array(rows, np.int32) for rows in examples))


WORDS = ids([[29, 0, 7], [3, 3, 1]], [[5] * 6])
SEGMENTS = ids([[0, 1, 1], [1, 0, 0]], [[1] * 6])
MASK = ids([[1, 0, 1], [2, -1, 1]], [[1] * 6])


def test_tables_of_floats():
    words, positions, _, *norm = FLOATS
    places = (
        ids([[5, 0, 2], [1, 1, 4]], [[0] * 6]),
        fed(*(np.arange(n, dtype=np.int32)[None] for n in (3, 6))),
    )
    embed = functools.partial(contrib, "EmbedLayerNormalization")
    check(
        [
            *embed(WORDS, SEGMENTS, *FLOATS, MASK, epsilon=0.1, outputs=3),
            *embed(WORDS, None, words, positions, None, *norm, outputs=2),
            *(embed(WORDS, SEGMENTS, *FLOATS, None, x, outputs=2)[0] for x in places),
        ]
    )


def test_tables_of_bytes():
    results = []
    for dtype in (np.uint8, np.int8):
        tables = [integers(dtype, *shape, seed=seed) for seed, shape in enumerate(SHAPES)]
        scales, zeros = (
            [number(n / 100) for n in range(1, 6)],
            [number(n * 9, dtype) for n in range(5)],
        )
        operands = WORDS, SEGMENTS, *tables, MASK, *scales, *zeros
        results += contrib("QEmbedLayerNormalization", *operands, outputs=2)
    check(results)


def test_ids_out_of_range_raise():
    words = ids([[1]], [[30]], [[-1]], [[2**31 - 1]], [[1]], [[1]], [[1] * 7], [[1]])
    segments = ids(*[[[1]]] * 4, [[2]], [[-1]], [[0] * 7], [[0, 0]])
    check_errors(contrib("EmbedLayerNormalization", words, segments, *FLOATS, outputs=2)[0])
    places = ids([[5]], [[6]], [[-1]], [[0, 0]], [[0], [0]])
    operands = ids([[1]]), ids([[1]]), *FLOATS, None, places
    check_errors(contrib("EmbedLayerNormalization", *operands, outputs=2)[0])
