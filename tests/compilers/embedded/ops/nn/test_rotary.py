"""Rotary position embeddings."""

import numpy as np

from tests.compilers.embedded.expressions import (
    check,
    check_errors,
    fed,
    op,
)
from tests.support import int64, random

LOWEST = np.finfo(np.float32).min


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
