"""How DynamicQuantizeLinear finds its range."""

from tests.compilers.embedded.expressions import check, dynamic, fed, op, printed
from tests.support import random


def test_short_rows_are_searched_for_their_range_in_blocks():
    # The extremes lie in the last elements, which the blocks do not divide evenly.
    long = random(1231, 10)
    long[-1, -2:] = 50, -70
    x = fed((300, 10), (1, 10), (7, 10), long)
    results = [*op("DynamicQuantizeLinear", x, outputs=3)]
    assert "r < 10:" not in printed(results)
    check([*results, *op("DynamicQuantizeLinear", op("Transpose", x), outputs=3)])


def test_rows_that_turn_out_short_or_long():
    x = dynamic((40, 2, 7), (3, 2, 191), (3, 2, 192), (1, 1, 1000), (2, 1, 1))
    turned = op("Transpose", x, perm=[2, 0, 1])
    check([result for y in (x, turned) for result in op("DynamicQuantizeLinear", y, outputs=3)])
