import numpy as np

from tests.compilers.embedded.expressions import check, fed, op, printed
from tests.support import integers, random


def language_model(change):
    weights, scales = integers(np.uint8, 40, 2, 16), random(40, 2)
    table = weights.reshape(40, 32).copy()
    table[39, 31] ^= change
    attributes = {"domain": "com.microsoft", "bits": 4, "block_size": 32}
    rows = op("GatherBlockQuantized", table, fed(np.array([[3, 39]])), scales, **attributes)
    return [op("MatMulNBits", rows, weights, scales, K=64, N=40, **attributes)]


def test_a_tied_table_is_not_read_and_one_that_differs_in_a_bit_is():
    tied, untied = language_model(0), language_model(1)
    # The table is the model's first constant.
    assert "w0[" not in printed(tied)
    assert "w0[" in printed(untied)
    # The second must not be served the first one's library from the cache.
    check(tied)
    check(untied)
