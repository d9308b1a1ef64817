import ml_dtypes
import numpy as np
import pytest

from omep.compilers.embedded.ops.registry import COMPUTED, OPERATORS, Operator, Reads
from omep.graph.model import PACKED, DType
from tests import support
from tests.compilers.embedded.expressions import fed, op, refusals
from tests.support import int64, node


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
    model = support.model([node("CastLike", "w x", "y")], feed, "y", constants, 21)
    (found,) = support.compiled_session(model, optimize=False).run(None, feed)
    pairs = np.append(values, 0).reshape(-1, 2)
    np.testing.assert_array_equal(found, pairs[:, 0] + 16 * pairs[:, 1])


def chain(step, count=400):
    """From the value ``v0`` to the last. A step gives the nodes from one name to the next."""
    return [each for i in range(count) for each in step(f"v{i}", f"v{i + 1}")], f"v{count}"


SIZES = {"one": int64(1), "two": int64(2), "end": int64(2**62)}


def test_sizes_may_nest_deeper_than_python_recurses(tmp_path):
    slices, rest = chain(lambda x, y: [node("Slice", [x, "one", "end"], [y])])
    model = support.model(slices, {"v0": ["n"]}, rest, SIZES)
    feeds = [{"v0": support.random(count)} for count in (405, 3)]
    support.assert_matches_ort(model, feeds, optimize=False, dump_dir=str(tmp_path))


def test_arithmetic_on_sizes_may_be_long():
    def step(x, y):
        return [node("Sub", [x, "one"], [f"{y}-"]), node("Max", [f"{y}-", "two"], [y])]

    steps, size = chain(step)
    nodes = [node("Shape", "x", "v0"), *steps, node("ConstantOfShape", size, "y")]
    feeds = [{"x": support.random(count)} for count in (409, 3)]
    support.assert_matches_ort(support.model(nodes, {"x": ["n"]}, "y", SIZES), feeds)
