"""What ``placement=auto`` takes and declines, by the embedded compiler's own estimates."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from omep.compilers.embedded.pipeline import survey
from omep.compilers.embedded.target import Target
from omep.graph.links import Links
from omep.graph.onnx_io import from_model
from omep.native.cpu import named_cpu
from omep.options import parse_options
from omep.partition.placement import partition
from tests.compilers.embedded.expressions import Model, calls, dynamic, fed, number, op
from tests.support import int64, random

MASKS = fed(random(1, 50, 384) > 0, random(2, 9, 384) > 0)


def test_auto_takes_one_column_of_a_large_value():
    result = op("Gather", op("Xor", MASKS, MASKS), fed(number(5, int)), axis=2)
    assert not placed(result).refusals
    # One loop checks the index, and one computes the column alone.
    assert calls([result], "run_loop") == 2


def surveyed(*results):
    graph = from_model(onnx.shape_inference.infer_shapes(Model(results).proto))
    return graph, survey(graph, Target.for_cpu(named_cpu("avx2"), {}))


def placed(*results):
    graph, found = surveyed(*results)
    return partition(Links(graph), found, parse_options({}))


def test_a_tie_is_declined_only_if_it_may_outgrow_the_dispatch_that_is_spared():
    def product(rows):
        return op("Gather", op("MatMul", rows, random(10, 8).astype(float)), fed(number([1], int)))

    few, more = random(4, 10).astype(float), random(5, 10).astype(float)
    assert placed(product(fed(few))).regions
    assert not placed(product(fed(few, more))).regions


def test_fusing_gains_nothing_where_the_value_is_stored_after_all():
    x = fed((8, 300, 100))
    assert placed(op("Relu", op("Neg", x))).regions
    assert not placed(op("MatMul", op("Neg", x), fed((100, 64)))).regions


def test_a_first_layer_must_win_by_more_if_its_image_may_be_tiny():
    def layer(images):
        return op("Conv", images, random(32, 1, 1, 3), group=32, strides=[2, 1])

    assert placed(layer(fed((2, 32, 96, 96)))).regions
    assert not placed(layer(dynamic((2, 32, 96, 96)))).regions
    assert calls([layer(dynamic((7, 32, 112, 5)))], "planar_conv") == 1


@pytest.mark.parametrize(("dtype", "is_cut"), [(np.float32, True), (np.float16, False)])
def test_a_slow_node_is_not_cut_out_where_that_would_round(dtype, is_cut):
    x, y = (fed(random(*shape).astype(dtype)) for shape in ((500, 2000), (2000, 500)))
    result = op("MatMul", x, y)
    for name in ("Neg", "Abs", "Sqrt", "Floor") * 3:
        result = op(name, result)
    assert bool(placed(result).regions) == is_cut


def test_fusing_gains_nothing_where_ort_takes_the_value():
    value = op("Add", fed((768, 300, 2)), fed((768, 300, 2)))
    assert not placed(op("Softmax", op("TopK", value, number([1], int), outputs=2)[0])).regions


@pytest.mark.parametrize(("dtype", "is_taken"), [(np.float32, False), (np.float16, True)])
def test_a_pool_of_halves_is_not_left_to_orts_scalar_code(dtype, is_taken):
    x = dynamic(random(1, 16, 128, 100).astype(dtype))
    x = replace(x, declared=(1, 16, 128, None))
    assert bool(placed(op("MaxPool", x, kernel_shape=[4, 3], dilations=[2, 2])).regions) == is_taken


@pytest.mark.parametrize(("heads", "is_taken"), [(1, False), (12, True)])
def test_a_mask_for_each_score_needs_several_heads_to_share_it(heads, is_taken):
    q, k, v = (fed((2, heads, 256, 48)) for _ in range(3))
    assert bool(placed(op("Attention", q, k, v, fed((2, 1, 256, 256)))).regions) == is_taken


def test_a_mask_from_an_input_does_not_make_a_first_layer():
    def last_gain(mask):
        x = op("Conv", fed((1, 192, 100)), random(192, 192, 1))
        _, found = surveyed(op("Conv", op("Mul", x, mask), random(192, 192, 3), pads=[1, 1]))
        return found.gains[2]

    assert last_gain(fed((1, 1, 100))) == last_gain(random(1, 1, 100))


def test_a_shallow_layer_stays_planar_unless_another_follows():
    layer = op("Conv", fed((2, 2, 500), (2, 2, 7)), random(256, 2, 1))
    assert calls([layer], "planar_conv") == 1
    assert calls([op("Conv", layer, random(256, 256, 3))], "planar_conv") == 0


def test_a_slice_whose_typical_size_is_0_still_counts_as_a_copy():
    x = replace(dynamic((5, 112, 112, 1)), declared=(None, None, None, 1))
    starts = op("Concat", number([-1], int), op("Neg", fed(number([0], int))), axis=0)
    ends, axes, steps = (number(pair, int) for pair in ([-(2**63), 2], [2, 3], [-1, 1]))
    assert not placed(op("Slice", x, starts, ends, axes, steps)).regions


@pytest.mark.parametrize(("depth", "is_taken"), [(3, False), (512, True)])
def test_an_integer_product_needs_more_than_a_few_terms(depth, is_taken):
    rows = fed(np.zeros((6000, depth), np.uint8))
    result = op("MatMulInteger", rows, np.ones((depth, 256), np.int8), number(3, np.uint8))
    assert bool(placed(result).regions) == is_taken


def test_a_join_of_unknown_lengths_keeps_the_order_of_its_plain_part():
    turned = op("Transpose", fed((64, 7), (64, 9)))
    result = op("Neg", op("Concat", turned, fed((300, 64), (5, 64)), axis=0))
    assert calls([result], "transpose") == 1


def _rows_of(width, dtype=np.float32):
    return fed(*(random(count, width, dtype=dtype) for count in (50, 100)))


@pytest.mark.parametrize(
    "result",
    [
        op("Sigmoid", op("MatMul", _rows_of(20), random(20, 1))),
        op(
            "MatMul",
            op("Sub", _rows_of(48, float), random(48, dtype=float)),
            random(48, 6, dtype=float),
        ),
        op("Tanh", op("MatMul", op("Reshape", _rows_of(32), int64(50, -1, 32)), random(32, 128))),
        op("Mul", op("Sub", _rows_of(10), random(10)), random(10)),
    ],
    ids=["one column", "float64", "inferred size", "short rows"],
)
def test_small_models_on_many_rows_are_taken(result):
    assert not placed(result).refusals


def test_the_sign_of_halves_is_left_to_orts_narrow_kernel():
    assert not placed(op("Sign", fed(np.zeros((256, 1000), np.float16)))).regions


def test_a_comparison_gains_nothing_and_the_reshape_before_it_would_be_a_copy():
    x = _rows_of(64)
    length = op(
        "Mul", op("Shape", x, end=1), op("Neg", op("Neg", op("Abs", op("Shape", x, start=1))))
    )
    assert not placed(op("Equal", op("Reshape", x, length), fed((1,), (1,)))).regions
