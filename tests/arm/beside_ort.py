"""Runs on Arm, with its ONNX Runtime: default placement takes each model, with ORT's answers.

Usage: python -m tests.arm.beside_ort CPU, which names the CPU that must be detected.
"""

import sys

import numpy as np

from omep.native.cpu import host_cpu, named_cpu
from tests.compilers.embedded.expressions import Model, fed, op
from tests.compilers.embedded.kernels.qconv.test_integer_conv import every_kind_of_window, network
from tests.compilers.embedded.ops.quantization.test_blocks import Blocks, on_the_grid
from tests.support import compiled_session, integers, ort_session, random


def compare(results, tolerance=0, **options):
    whole = Model(results)
    session, reference = compiled_session(whole.proto, **options), ort_session(whole.proto)
    for run, feed in enumerate(whole.feeds()):
        whole.compare(session.run(None, feed), reference.run(None, feed), run, tolerance)


def products():
    for left, right in [(np.uint8, np.int8), (np.uint8, np.uint8), (np.int8, np.int8)]:
        a = fed(integers(left, 1, 300), integers(left, 21, 300))
        yield op("MatMulInteger", a, integers(right, 300, 70), integers(left), integers(right))


def main(cpu):
    assert host_cpu().features == named_cpu(cpu).features, host_cpu()
    compare([*products(), *every_kind_of_window()])
    compare(network(), placement="auto")
    a = fed(on_the_grid(21, 256, 32))
    compare([Blocks(4, 32, True, 256, 1000).times(a, 4)], 1e-2, placement="auto")
    if cpu == "neon-bf16":
        compare([op("MatMul", a, random(256, 100))], 1e-2, precision="bf16")


if __name__ == "__main__":
    main(sys.argv[1])
