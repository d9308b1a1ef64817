"""What a region may assume of its inputs, and what happens around a declined node."""

import numpy as np
import pytest

from tests.compilers.embedded.expressions import Model, check, dynamic, fed, op, refusals, size_of
from tests.support import assert_matches_ort, compiled_session, int64, model, node, random, tensor


def test_the_rank_after_a_declined_node_is_inferred():
    x = dynamic((2, 6), (3, 4))
    # ORT cannot tell the length of this shape, and so knows no rank from here on.
    kept = op("Slice", op("Shape", x), int64(0), op("Mul", op("Shape", op("Shape", x)), int64(1)))
    places = op("NonZero", op("Relu", op("Reshape", x, kept)))
    check([op("GatherND", x, op("Transpose", places))], left="NonZero")


def test_a_stale_size_after_a_declined_node_is_not_believed():
    nodes = [node("Hardmax", "x", "h"), node("Add", "h x", "y")]
    whole = model(nodes, {"x": ["batch", 4]}, "y")
    whole.graph.value_info.append(tensor("h", [1, 4]))
    assert_matches_ort(whole, [{"x": random(1, 4)}, {"x": random(3, 4)}], left="Hardmax")


def test_known_sizes_cross_from_one_region_to_the_next():
    x = fed((2, 3, 4), (5, 3, 4))
    shape = op("Concat", size_of(x, 0), int64(-1), size_of(x, 2), axis=0)
    check([op("Relu", op("Reshape", op("Hardmax", op("Relu", x)), shape))], left="Hardmax")


def test_sizes_of_one_name_need_not_agree():
    whole = model([node("Add", "a b", "y")], {"a": ["n", 3], "b": ["n", 3]}, "y")
    assert_matches_ort(whole, {"a": random(4, 3), "b": random(1, 3)})


def test_outputs_that_are_views_constants_or_each_other():
    x = fed((3, 4))
    result = op("Relu", x)
    same = [op("Identity", value) for value in (x, result, result, random(20))]
    check([result, *same, op("Reshape", result, int64(-1)), op("Gather", result, np.array(0))])


def test_tensor_names_stay_out_of_the_source(tmp_path):
    name = '*/ "%s%n\\\n#error'
    whole = model([node("Relu", [name], ["y"], name=name)], {name: [3]}, "y")
    compiled_session(whole, dump_dir=str(tmp_path))
    (source,) = tmp_path.rglob("*.c")
    assert "#error" not in source.read_text()


@pytest.mark.parametrize("opset", [6, 29])
def test_an_opset_that_the_operators_do_not_follow_is_declined(opset):
    assert f"opset {opset} is outside" in refusals([op("Relu", fed((3,)))], opset)[0]


def test_more_elements_than_an_int32_can_count(monkeypatch):
    # Poisoning 3 GB would only double the time.
    monkeypatch.delenv("_OMEP_GUARD_PAGES")
    rows = op("Expand", fed(np.array([[1], [2], [3]], np.uint8)), fed(int64(1, 2**30)))
    last = op("Slice", op("Reshape", rows, int64(-1)), int64(-2), int64(2**62))
    whole = Model([last, op("Size", rows)])
    got = compiled_session(whole.proto, optimize=False).run(None, *whole.feeds())
    assert (got[0].tolist(), got[1]) == ([3, 3], 3 * 2**30)
