import numpy as np
import pytest

from tests.compilers.embedded.expressions import (
    INF,
    NAN,
    check,
    check_errors,
    dynamic,
    fed,
    follows_recent_ort,
    number,
    op,
    size_of,
)
from tests.support import int64

SPECIAL = number([NAN, INF, -INF, 0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 3, -7])
ORDINARY = np.linspace(-4, 4, 37, dtype=np.float32)
COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal")


def all_pairs(values):
    return fed(values[:, None]), fed(values)


def extremes(dtype):
    limits = np.iinfo(dtype)
    return np.array([limits.min, limits.max, limits.max - 1, 0, 1, 2, 7, limits.min // 9], dtype)


@follows_recent_ort
def test_functions_of_one_float():
    names = "Abs Neg Sign Floor Ceil Round Sqrt Reciprocal Exp Log Tanh Erf Sin Cos Tan Asin Acos"
    names += " Atan Sinh Cosh Asinh Acosh Atanh IsNaN IsInf Identity"
    x = fed(SPECIAL, ORDINARY)
    check([*(op(name, x) for name in names.split()), op("IsInf", x, detect_negative=0)])


@follows_recent_ort
def test_activations():
    names = "Relu LeakyRelu Sigmoid HardSigmoid HardSwish Gelu Softplus Softsign Mish Elu Selu"
    names += " Celu Swish ThresholdedRelu Shrink"
    x = fed(SPECIAL, ORDINARY, 30 * ORDINARY)
    results = [op(name, x) for name in names.split()]
    results += [op(name, x, alpha=0.3) for name in ("LeakyRelu", "Elu", "Selu", "Celu", "Swish")]
    results += [op("Gelu", x, approximate="tanh"), op("Shrink", x, bias=1.5, lambd=1.0)]
    check([*results, op("PRelu", x, number([0.25]))])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_arithmetic_on_floats(dtype):
    x, y = all_pairs(SPECIAL.astype(dtype))
    results = [op(name, x, y) for name in ("Add", "Sub", "Mul", "Div", "Pow", *COMPARISONS)]
    results += [op(name, x, y, x) for name in ("Max", "Min", "Sum")]
    results += [op("Pow", y, number(power, dtype)) for power in (0, 1, 2, 3, 0.5, -1)]
    check([*results, op("Mod", x, y, fmod=1), op("Exp", y), op("Tanh", y)])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32, np.int64])
@follows_recent_ort
def test_arithmetic_on_integers_wraps(dtype):
    x, y = all_pairs(extremes(dtype))
    names = ("Add", "Sub", "Mul", "Max", "Min", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
    results = [op(name, x, y) for name in (*names, *COMPARISONS)]
    results += [op(name, y) for name in ("Abs", "Sign", "BitwiseNot")]
    results += [op("BitShift", x, y, direction=way) for way in ("LEFT", "RIGHT")]
    divisors = fed(np.array([1, 2, 7, -3, -100]).astype(dtype))
    check([*results, op("Div", x, divisors), op("Mod", x, divisors)], opset=28)


def test_logic():
    x, y = all_pairs(np.array([True, False]))
    results = [op(name, x, y) for name in ("And", "Or", "Xor", "Equal")]
    check([*results, op("Not", x), op("Where", x, fed((2,)), fed((3, 1, 1)))])


def test_casts():
    sources = [number([0, 0.9, 1, 2.5, 126.9]), number([0, 0.1, 100], float), SPECIAL > 0]
    sources += [extremes(dtype) for dtype in (np.uint8, np.int32, np.int64)]
    results = [op("Cast", fed(x), to=to) for x in sources for to in (1, 3, 4, 6, 7, 9, 11, 13)]
    check(
        [*results, op("Cast", fed(SPECIAL), to=9), op("Cast", fed(-sources[0]), to=7)], tolerance=0
    )


def test_clip_takes_a_missing_bound_for_the_largest_number_and_nan_for_none():
    x, bound = fed(SPECIAL), fed(number(1), number(NAN), number(-2))
    pairs = [(number(-1), number(2)), (bound, None), (None, bound), (number(0), bound)]
    results = [op("Clip", x, *pair) for pair in pairs]
    check([*results, op("Clip", fed(int64(-5, 9)), number(0, np.int64))], tolerance=0)
    check([op("Clip", x, min=-1.0), op("Clip", x, min=-1.0, max=0.5)], opset=9, tolerance=0)


def test_any_dynamic_size_may_be_one_or_zero():
    x = dynamic((3, 5), (1, 5), (3, 1), (1, 1), (0, 5), (1, 0), (1, 1))
    y = dynamic((3, 5), (3, 1), (1, 20), (4, 9), (1, 5), (3, 1), (0, 0))
    total = op("Add", x, y)
    check([op("Mean", total, x, y), op("ReduceSum", op("Mul", total, x), int64(0))])


def test_arithmetic_on_sizes_is_that_of_integers():
    size = size_of(dynamic((6,), (13,), (0,)), 0)
    narrow = op("Mul", op("Cast", size, to=6), number([2**30], np.int32))
    huge = op("Add", size, int64(2**63 - 7))
    results = [op(name, size, int64(5)) for name in ("BitwiseAnd", "BitwiseOr", "Mod")]
    results += [op("Div", op("Sub", size, int64(9)), int64(2)), op("Cast", narrow, to=7)]
    check([*results, op("Less", huge, int64(0))])


@follows_recent_ort
def test_sizes_that_cannot_broadcast():
    check_errors(op("Add", dynamic((2, 3), (2, 3), (0, 3)), dynamic((2, 3), (2, 4), (2, 3))))


@pytest.mark.parametrize("name", ["Div", "Mod"])
@follows_recent_ort
def test_integer_division_by_zero(name):
    check_errors(op(name, fed(int64(4, 5)), fed(int64(2, 3), int64(2, 0))))
