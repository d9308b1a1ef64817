import ml_dtypes
import numpy as np
import pytest

from omep.compilers.embedded.ops.registry import COMPUTED, OPERATORS, Operator, Reads
from omep.graph.model import PACKED, DType
from tests import support
from tests.compilers.embedded.expressions import fed, op, refusals


@pytest.mark.parametrize("name", ["int4", "uint4", "float8_e4m3fn", "float8_e5m2"])
def test_an_operator_declines_a_type_that_it_does_not_know(name):
    values = np.ones((3, 5), getattr(ml_dtypes, name))
    results = [op("Transpose", values), op("Transpose", fed(values))]
    assert refusals(results) == [f"{name} is not supported"] * 2


def test_a_packed_constant_reaches_compiled_code_as_bytes(monkeypatch):
    def lower_double(b, op):
        """A test double for an operator of packed types: it returns the bytes."""
        packed = op.packed[0]
        assert (packed.dtype, packed.shape) == (DType.UINT4, (9, 15))
        return b.elementwise(lambda byte, _: byte, packed.data, op[1])

    entry = Operator(lower_double, Reads.MEMORY, COMPUTED | PACKED)
    monkeypatch.setitem(OPERATORS, ("", "CastLike"), entry)
    values = np.arange(135) % 13
    constants = {"w": values.reshape(9, 15).astype(ml_dtypes.uint4)}
    feed = {"x": np.zeros(1, np.uint8)}
    model = support.model([support.node("CastLike", "w x", "y")], feed, "y", constants, 21)
    (found,) = support.compiled_session(model, optimize=False).run(None, feed)
    pairs = np.append(values, 0).reshape(-1, 2)
    np.testing.assert_array_equal(found, pairs[:, 0] + 16 * pairs[:, 1])
