"""An output that is an input with a few changes may be that input's buffer."""

import numpy as np
import onnxruntime
import pytest

from tests.compilers.embedded.expressions import Model, fed, on_this_cpu, op, printed
from tests.support import int64, ort_session

CACHE = fed((2, 50, 8))
UPDATES = {
    "TensorScatter": op("TensorScatter", CACHE, fed((2, 3, 8)), fed(int64(4, 47))),
    "ScatterND": op("ScatterND", CACHE, fed(int64(1, 7).reshape(1, 2)), fed((1, 8))),
    "ScatterElements": op(
        "ScatterElements", CACHE, fed(int64(9).reshape(1, 1, 1)), fed((1, 1, 1)), axis=1
    ),
}


def run_with_one_buffer(results):
    """The cache is bound as the first output too."""
    whole = Model(results)
    (feed,) = whole.feeds()
    cache, *others = feed
    session, wanted = on_this_cpu(whole.proto), ort_session(whole.proto).run(None, feed)
    first, *rest = (output.name for output in whole.proto.graph.output)
    binding, value = (
        session.io_binding(),
        onnxruntime.OrtValue.ortvalue_from_numpy(feed[cache].copy()),
    )
    binding.bind_ortvalue_input(cache, value)
    binding.bind_ortvalue_output(first, value)
    for name in others:
        binding.bind_cpu_input(name, feed[name])
    for name in rest:
        binding.bind_output(name)
    session.run_with_iobinding(binding)
    whole.compare(binding.copy_outputs_to_cpu(), wanted, 0, 0)
    np.testing.assert_array_equal(value.numpy(), wanted[0])
    whole.compare(session.run(None, feed), wanted, 1, 0)


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_overwrites_its_input(name):
    assert "overwrites = 0" in printed([UPDATES[name]])
    run_with_one_buffer([UPDATES[name]])


def test_an_input_that_is_still_needed_is_kept():
    update = UPDATES["TensorScatter"]
    starts, ends, axes = int64(0), int64(9), int64(1)
    shifted = op("TensorScatter", CACHE, op("Slice", CACHE, starts, ends, axes), int64(1, 2))
    for results in ([update, op("Sub", update, CACHE)], [shifted]):
        assert "overwrites" not in printed(results)
        run_with_one_buffer(results)
