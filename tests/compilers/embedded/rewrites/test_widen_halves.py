import ml_dtypes
import numpy as np
import onnxruntime
import pytest

from omep.compilers.embedded.builder import Builder
from omep.compilers.embedded.lowering import GraphLowering
from omep.compilers.embedded.pipeline import stages, survey
from omep.compilers.embedded.rewrites.widen_halves import widen_halves
from omep.compilers.embedded.target import Target
from omep.graph import symbolic as sym
from omep.graph.model import DType, TensorType
from omep.graph.onnx_io import from_model
from omep.native.cpu import named_cpu
from tests import support
from tests.compilers.embedded.expressions import Model, check, fed, follows_recent_ort, number, op
from tests.support import int64, node, random

TARGET = Target.for_cpu(named_cpu("avx2"), {})
F16, BF16 = np.float16, ml_dtypes.bfloat16


def encoder(dtype, rounded_to):
    """An embedding, a dense layer, a convolution and the tied table again, in any float type."""

    def weight(*shape):
        return (random(*shape) / 4).astype(rounded_to).astype(dtype)

    nodes = [
        node("Gather", "table ids", "rows"),
        node("Add", "rows x", "sum"),
        node("LayerNormalization", "sum scale", "normal"),
        node("MatMul", "normal w", "hidden"),
        node("Tanh", "hidden", "active"),
        node("Conv", "active filters", "mixed", pads=[1, 1]),
        node("Transpose", "table", "columns"),
        node("MatMul", "mixed columns", "logits"),
        node("Softmax", "logits", "y"),
    ]
    constants = {"table": weight(50, 32), "scale": weight(32), "w": weight(32, 32)}
    constants["filters"] = weight(7, 7, 3)
    inputs = [support.tensor("ids", ["n", 7], np.int64), support.tensor("x", ["n", 7, 32], dtype)]
    return support.model(nodes, inputs, [support.tensor("y", None, dtype)], constants, 22)


IDS = np.arange(21).reshape(3, 7) * 2


def test_float16_is_as_close_to_the_float32_model_as_ort_is():
    x = random(3, 7, 32).astype(F16)
    (exact,) = support.ort_session(encoder(np.float32, F16)).run(
        None, {"ids": IDS, "x": x.astype(np.float32)}
    )
    model, feed = encoder(F16, F16), {"ids": IDS, "x": x}
    (ours,) = support.compiled_session(model).run(None, feed)
    (theirs,) = support.ort_session(model).run(None, feed)
    assert ours.dtype == F16
    np.testing.assert_allclose(ours, exact, rtol=2**-10)
    # Both round only their output, so they differ by the order of float32 sums.
    assert np.abs(ours - exact).sum() <= 1.001 * np.abs(theirs - exact).sum()


def test_bfloat16_runs_though_ort_has_no_kernels_for_it():
    x, y = random(3, 7, 32).astype(BF16), np.empty((3, 7, 50), BF16)
    feed = {"ids": IDS, "x": x.astype(np.float32)}
    (exact,) = support.ort_session(encoder(np.float32, BF16)).run(None, feed)
    session = support.compiled_session(encoder(BF16, BF16), placement="auto")
    binding = session.io_binding()
    binding.bind_cpu_input("ids", IDS)
    for bind, name, array in (
        (binding.bind_ortvalue_input, "x", x),
        (binding.bind_ortvalue_output, "y", y),
    ):
        bits = array.view(np.uint16)
        bind(
            name, onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, int(DType.BFLOAT16))
        )
    session.run_with_iobinding(binding)
    np.testing.assert_allclose(y.astype(np.float32), exact, rtol=2**-7)


def cast(x, dtype):
    return op("Cast", x, to=int(dtype))


def test_values_are_rounded_where_ort_rounds_them():
    # Rounding to float16 makes the first 2.5, and the second infinite.
    wide, narrow = fed(np.float32([2.5001, 70_000])), fed(F16([1.001, 300]))

    def half():
        return cast(wide, DType.FLOAT16)

    def square():
        return op("Mul", narrow, narrow)

    results = [
        cast(half(), DType.FLOAT32),
        cast(cast(wide, DType.BFLOAT16), DType.FLOAT32),
        op("Round", half()),
        op("Sqrt", half()),
        op("Sqrt", square()),
        op("Sqrt", op("Transpose", square())),
        op("Sqrt", cast(square(), DType.FLOAT16)),
        op("IsInf", square()),
        cast(square(), DType.INT32),
        op("Concat", narrow, square(), axis=0),
    ]
    check(results, tolerance=0, opset=21)


def test_an_output_is_not_rounded_for_the_nodes_that_read_it():
    x = fed(F16([1.001, 300]))
    chosen = op("Where", fed(np.array([True, True])), op("Mul", x, x), F16(0))
    check([chosen, op("Sqrt", chosen)], tolerance=0, opset=21)


def test_operators_that_name_a_half_type_compute_in_float32():
    x, steps = fed(random(4, 9).astype(F16)), fed(support.integers(np.int8, 4, 9))
    zeros = op("ConstantOfShape", op("Shape", x), value=F16([0.5]))
    results = [
        op("Add", op("DequantizeLinear", steps, number(0.03, F16)), x),
        op("Add", x, zeros),
        op("Mul", op("CastLike", steps, x), x),
        op("Where", op("Less", x, zeros), op("Exp", x), x),
    ]
    check(results, tolerance=1e-3, opset=21)


@follows_recent_ort
@pytest.mark.parametrize("opset", [21, 23])
def test_quantizing_divides_in_the_type_that_the_opset_says(opset):
    x, zero = random(40, 100), number(3, np.int8)
    narrow = fed(x.astype(F16)), number(0.037, F16), zero
    results = [op("QuantizeLinear", *narrow)]
    if opset == 23:
        results.append(op("QuantizeLinear", *narrow, precision=int(DType.FLOAT32)))
        results.append(
            op("QuantizeLinear", fed(x), number(0.037), zero, precision=int(DType.FLOAT16))
        )
    check(results, opset=opset)


def test_a_table_is_gathered_before_it_is_widened():
    rewritten = widen_halves(from_model(encoder(F16, F16)), TARGET)
    widened = {n.inputs[0] for n in rewritten.nodes if n.attributes.get("to") == DType.FLOAT32}
    assert widened == {"rows", "x", "scale", "w", "filters", "columns"}


def test_a_table_that_the_model_widens_is_never_stored_wide():
    table = cast(random(50, 32).astype(F16), DType.FLOAT32)
    results = [op("Gather", table, fed(IDS)), op("Gather", table, fed(IDS[0]))]
    check(results)
    lowering = GraphLowering(graph := from_model(Model(results).proto), Builder(TARGET))
    for each in graph.nodes:
        lowering.lower(each)
    written = [buffer for step in lowering.program().steps for buffer in step.writes()]
    assert {b.sizes for b in written if b.dtype == DType.FLOAT32} == {(3, 7, 32), (7, 32)}


def test_a_survey_answers_for_the_original_nodes():
    x = fed(random(2, 9).astype(F16), random(3, 9).astype(F16))
    largest, _ = op("TopK", op("Exp", x), int64(4), outputs=2)
    graph = from_model(Model([op("Neg", largest)]).proto)
    found = survey(graph, TARGET)
    assert (set(found.refusals), set(found.gains)) == ({1}, {0, 2})
    assert set(found.types) <= set(graph.types)
    assert found.types[graph.nodes[0].outputs[0]] == TensorType(DType.FLOAT16, (None, 9))


@pytest.mark.parametrize("left", ["Sigmoid", "Transpose"])
def test_a_node_between_two_regions_runs_on_ort(left):
    nodes = [node("Exp", "x", "a"), node(left, "a", "b"), node("Add", "b a", "y")]
    feed = {"x": random(9, 9).astype(F16)}
    model = support.model(nodes, feed, "y")
    session = support.assert_matches_ort(model, feed, rtol=2e-3, exclude_ops=left, left=left)
    assert len(session.report().regions) == 2


def test_weights_that_only_matmuls_and_gathers_read_stay_narrow():
    *_, (_, program) = stages(from_model(encoder(F16, F16)), TARGET)
    prepared = {buffer for step in program.preparation for buffer in step.writes()}
    kept = prepared.intersection(buffer for step in program.steps for buffer in step.reads())
    wide = [sym.product(buffer.sizes) for buffer in kept if buffer.dtype == DType.FLOAT32]
    # The filters are widened, and they are smaller than either matrix.
    assert max(wide, default=0) < 32 * 32


def test_blocks_of_4_bits_with_half_scales():
    x, scales = fed(random(3, 64).astype(F16)), (random(24, 2) / 16).astype(F16)
    table, ms = support.integers(np.uint8, 24, 2, 16), {"domain": "com.microsoft"}
    nibbles = support.integers(np.int8, 64, 24, bits=4).astype(ml_dtypes.int4)
    blocks = {"block_size": 32, "bits": 4}
    results = [
        op("MatMulNBits", x, table, scales, K=64, N=24, **blocks, **ms),
        op("GatherBlockQuantized", table.reshape(24, 32), fed(IDS // 2), scales, **blocks, **ms),
        op("MatMul", x, op("DequantizeLinear", nibbles, scales.T, axis=0, block_size=32)),
    ]
    check(results, tolerance=1e-3, opset=21)
