"""The adapter's calls of onnx-mlir's C ABI, against a double of a compiled library."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from tests.support import compiled_session, model, node, random

RETURN_NULL, WRONG_SHAPE, TWO_OWNERS, AS_CLANG = 1, 2, 3, 4


class Loaded:
    """A session on the library double, whose variables can be read and set."""

    def __init__(self, double, outputs="y", **options):
        nodes = [node("Neg", "x", name) for name in outputs.split()]
        source = model(nodes, {"x": ["n"]}, outputs)
        self.session = compiled_session(source, optimize=False, **options, **double.options)
        (path,) = double.cache.rglob("libr*.so")
        self._library = ctypes.CDLL(path)

    def variable(self, name, kind=ctypes.c_int):
        return kind.in_dll(self._library, f"double_{name}")

    def run(self, x):
        return self.session.run(None, {"x": x})


def test_inputs_are_not_copied_and_nothing_leaks(double):
    loaded, x = Loaded(double), random(256)
    for _ in range(100_000):
        (y,) = loaded.run(x)
    np.testing.assert_array_equal(y, -x)
    assert loaded.variable("last_input", ctypes.c_void_p).value == x.ctypes.data
    assert (loaded.variable("calls").value, loaded.variable("live_blocks").value) == (100_000, 0)


def test_a_misaligned_input_is_copied_and_an_empty_one_needs_no_call(double):
    loaded = Loaded(double)
    assert loaded.run(random(0))[0].shape == (0,)
    assert loaded.variable("calls").value == 0
    x = np.frombuffer(b"." + random(8).tobytes(), np.float32, offset=1)
    np.testing.assert_array_equal(loaded.run(x)[0], -x)
    assert loaded.variable("last_input", ctypes.c_void_p).value % 4 == 0


def test_a_library_that_misbehaves_fails_one_run(double):
    loaded, x = Loaded(double), random(4)
    for mode, words in ((RETURN_NULL, "rejected its inputs"), (WRONG_SHAPE, "wrong shape")):
        loaded.variable("mode").value = mode
        with pytest.raises(Fail, match=words):
            loaded.run(x)
    loaded.variable("mode").value = 0
    np.testing.assert_array_equal(loaded.run(x)[0], -x)
    assert loaded.variable("live_blocks").value == 0


def test_a_block_with_two_owners_is_freed_once(double):
    loaded, x = Loaded(double, "y z"), random(4)
    loaded.variable("mode").value = TWO_OWNERS
    np.testing.assert_array_equal(loaded.run(x), [-x, -x])
    assert loaded.variable("live_blocks").value == 0


@pytest.mark.parametrize("threads", [1, 3])
def test_parallel_loops_are_shared_among_the_sessions_threads(double, threads):
    loaded = Loaded(double, threads=threads)
    inputs = [random(length) for length in (*range(1, 9), 1000)] * 20
    with ThreadPoolExecutor(4) as pool:
        for x, (y,) in zip(inputs, pool.map(loaded.run, inputs), strict=True):
            np.testing.assert_array_equal(y, -x)
    loaded.run(random(100))
    assert loaded.variable("members").value == threads


def test_parallel_loops_may_have_many_captures_and_nest(double):
    loaded, x = Loaded(double, threads=3), random(22)
    loaded.variable("mode").value = AS_CLANG
    np.testing.assert_array_equal(loaded.run(x)[0], -x)
    assert loaded.variable("members").value == 3
