"""DynamicQuantizeMatMul and MatMulIntegerToFloat."""

import functools

import numpy as np

from tests.compilers.embedded.expressions import check, fed, number, op
from tests.support import integers, random

contrib = functools.partial(op, domain="com.microsoft")
SIGNED, UNSIGNED = integers(np.int8, 40, 33, bits=7), integers(np.uint8, 40, 33)
SCALE, SCALES, BIAS = number(0.02), abs(random(33)) / 50, random(33)


def test_quantizing_at_run_time():
    x = fed((2, 7, 40), (1, 1, 40))
    check(
        [
            contrib("DynamicQuantizeMatMul", x, SIGNED, SCALE),
            contrib("DynamicQuantizeMatMul", x, UNSIGNED, SCALES, integers(np.uint8, 33), BIAS),
        ]
    )


def test_scaling_the_sums():
    x, zero = fed(integers(np.uint8, 2, 7, 40)), fed(number(99, np.uint8))
    stack = fed(integers(np.int8, 2, 40, 5, bits=7))
    multiply = functools.partial(contrib, "MatMulIntegerToFloat")
    check(
        [
            multiply(x, SIGNED, fed(number(0.5)), SCALES, zero, None, BIAS),
            multiply(x, UNSIGNED, fed((2, 7, 1)), SCALE, zero, number(3, np.uint8)),
            multiply(x, stack, SCALE, SCALE),
        ]
    )
