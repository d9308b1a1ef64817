"""How DynamicQuantizeLinear finds its range."""

from tests.compilers.embedded.expressions import check, fed, op, printed


def test_short_rows_are_searched_for_their_range_as_one():
    x = fed((300, 10), (1, 10), (7, 10))
    results = [*op("DynamicQuantizeLinear", x, outputs=3)]
    assert "r < 10*in0.dim0" in printed(results)
    check([*results, *op("DynamicQuantizeLinear", op("Transpose", x), outputs=3)])
