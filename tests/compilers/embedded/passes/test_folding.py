"""Short rows that are laid side by side."""

import numpy as np

from tests.compilers.embedded.expressions import NAN, check, dynamic, fed, op, printed
from tests.support import int64, random

#: Around the fewest rows that fold, with and without some left over, at each vector width.
HEIGHTS = [0, 1, 15, 16, 31, 32, 39, 64, 67, 300]


def test_a_bias_is_repeated_over_short_rows(machine):
    colours = op("Mul", op("Sub", fed(*((2, n, 3) for n in HEIGHTS)), random(3)), random(3))
    assert ", 24]: float32 = mul(sub(" in printed([colours])
    shapes = [(2, height, width) for height, width in zip(HEIGHTS[::-1], range(1, 11), strict=True)]
    x = dynamic(*shapes)
    per_image = dynamic(*((2, 1, width if width != 4 else 1) for _, _, width in shapes))
    gaps = op("Slice", x, int64(0), int64(2), int64(2))
    results = [colours, op("Exp", op("Add", x, per_image)), op("Add", gaps, random(1))]
    check([*results, op("Greater", x, per_image)], machine=machine)


def test_narrow_columns_are_reduced_in_groups(machine):
    static = fed(*((3, n, 5) for n in HEIGHTS[1:]))
    assert "over [3, 1, 40*" in printed([op("ReduceSum", static, int64(1))])
    x = dynamic(*((2, n, 1 + n % 13) for n in HEIGHTS[1:]))
    whole = dynamic(*((random(n, 3) * 100).astype(np.int32) for n in HEIGHTS[1:]))
    kinds = "ReduceSum", "ReduceMax", "ReduceMin", "ReduceLogSumExp"
    results = [op(kind, each, int64(1)) for kind in kinds for each in (static, x)]
    results += [op(kind, x, axis=1) for kind in ("Softmax", "LogSoftmax", "ArgMax")]
    check([*results, op("ReduceMax", whole, int64(0))], machine=machine)


def test_a_nan_spoils_only_its_own_column():
    values = random(100, 3)
    values[37, 1] = NAN
    check([op("Softmax", fed(values), axis=0), op("Softmax", fed(values), axis=1)])
