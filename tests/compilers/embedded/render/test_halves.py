"""float16 and bfloat16 as storage: casts round as ORT's do, and moves keep every bit."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from tests.compilers.embedded.expressions import Model, check, dynamic, fed, number, op, printed
from tests.support import int64, ort_session, random

HALVES = {TensorProto.FLOAT16: np.float16, TensorProto.BFLOAT16: ml_dtypes.bfloat16}
_EVERY_PATTERN = np.arange(2**16, dtype=np.uint16)


def _around_every_tie(half):
    """Each value of the type, each midpoint of two, and the float32s on both sides of that."""
    with np.errstate(all="ignore"):
        values = _EVERY_PATTERN.view(half).astype(np.float32)
        ties = np.append(values[:-1] / 2 + values[1:] / 2, np.float32([65520, 3.3961775e38]))
        return np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])


def _same_bits(got, wanted):
    assert got.dtype == wanted.dtype
    np.testing.assert_array_equal(got, wanted)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(wanted[got == 0]))


def test_every_value_widens_and_every_tie_rounds_to_even(machine):
    nans = np.uint32([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF]).view(np.float32)
    samples = np.concatenate([*map(_around_every_tie, HALVES.values()), nans])
    x, patterns = dynamic(samples), _EVERY_PATTERN.view(np.float16)
    results = [op("Cast", op("Cast", x, to=to), to=1) for to in HALVES]
    whole = Model([*results, op("Cast", x, to=10), op("Cast", dynamic(patterns), to=1)])
    with np.errstate(all="ignore"):
        wanted = [samples.astype(half).astype(np.float32) for half in HALVES.values()]
        wanted += [samples.astype(np.float16), patterns.astype(np.float32)]
    for session in (machine(whole.proto), ort_session(whole.proto, optimize=False)):
        for got, exact in zip(session.run(None, *whole.feeds()), wanted, strict=True):
            _same_bits(got, exact)


@pytest.mark.parametrize("half", HALVES)
def test_casts_of_other_types_and_of_constants(half):
    # The first two round one way at once, and the other way through float32.
    doubles = np.array([1 + 2**-11 + 2**-30, 1 + 2**-8 + 2**-30, 65519.9999999, 0, -3.7, 1e-40])
    integers = np.array([0, 1, -7, 257, 2049, 2051, 65504, 2**24 + 1])
    sources = [fed(doubles), fed(integers), fed(integers > 0), fed(np.float16([0.1, 6e-8, 999]))]
    sources += [number(value, np.float64) for value in doubles]
    results = [op("Cast", op("Cast", x, to=half), to=11) for x in sources]
    small = op("Cast", fed(np.float32([0, 0.4, 1, 2.6, 100])), to=half)
    results += [op("Cast", small, to=to) for to in (2, 3, 6, 7, 9, 10)]
    check(results, tolerance=0)


@pytest.mark.parametrize("half", HALVES)
def test_moves(half):
    # ORT may leave out the rounding around a move, so the values need none.
    exact = (random(*shape).astype(HALVES[half]).astype(np.float32) for shape in [(19, 21), (8, 3)])
    x = op("Cast", dynamic(*exact), to=half)
    table = random(7, 33).astype(HALVES[half])
    results = [
        op("Transpose", x),
        op("Concat", x, op("Slice", x, int64(1), int64(3), int64(1)), axis=1),
        op("Gather", x, fed(int64(2, -1, 0)), axis=1),
        op("Gather", table, fed(int64(6, 0))),
        op("ScatterND", x, fed(int64(2).reshape(1, 1)), op("Slice", x, int64(0), int64(1))),
        op("Reshape", x, int64(-1)),
        op("ConstantOfShape", op("Shape", x), value=np.array([0.3], HALVES[half])),
    ]
    if half == TensorProto.FLOAT16:
        is_picked = op("Less", dynamic((19, 1), (8, 1)), number(0))
        results += [op("Where", is_picked, x, number(-np.inf, np.float16))]
        results += [op("Pad", x, int64(1, 0, 2, 3), number(1.5, np.float16))]
    check([op("Cast", result, to=1) for result in results], tolerance=0)


def test_a_softmax_of_halves_keeps_its_powers_in_a_row_of_float32():
    x = fed(*(random(rows, 37).astype(np.float16) for rows in (1, 5)))
    results = [op("Softmax", x)]
    (powers,) = [line for line in printed(results).splitlines() if "exp" in line]
    assert ": float32 =" in powers
    check(results, tolerance=1e-3)
