"""TensorScatter."""

import numpy as np

from tests.compilers.embedded.expressions import (
    check,
    check_errors,
    dynamic,
    fed,
    follows_recent_ort,
    op,
)
from tests.support import int64, integers, random

pytestmark = follows_recent_ort


def test_axes_modes_and_types():
    cache, new = fed((2, 3, 9, 5), (1, 3, 3000, 5)), fed((2, 3, 4, 5), (1, 3, 1, 5))
    starts, far = fed(int64(5, 0), int64(2999)), fed(int64(7, 31), int64(2**40))
    halves = (fed(random(2, 3, n, dtype=np.float16)) for n in (7, 2))
    check(
        [
            op("TensorScatter", cache, new),
            op("TensorScatter", cache, new, starts),
            op("TensorScatter", cache, new, far, mode="circular"),
            op(
                "TensorScatter",
                cache,
                op("Transpose", fed((2, 2, 3, 5), (1, 0, 3, 5)), perm=[0, 2, 1, 3]),
            ),
            op("TensorScatter", *halves, int64(1, 5), axis=-1),
            op("TensorScatter", *(fed(integers(np.int8, 2, n, 3)) for n in (7, 2)), axis=1),
            op("TensorScatter", fed((2, 400, 100)), fed((2, 1, 100)), int64(399, 330)),
        ]
    )


def test_bad_indices_and_sizes_raise():
    starts = dynamic(*(int64(0, last) for last in (3, 4, -1, 2**63 - 1, 0, 0)), int64(0))
    new = dynamic(*[(2, 2, 4)] * 4, (2, 6, 4), (2, 2, 3), (2, 2, 4))
    check_errors(op("TensorScatter", fed((2, 5, 4)), new, starts))
