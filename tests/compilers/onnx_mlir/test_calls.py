"""onnx-mlir's code calls omep's kernels for the heavy operators, and does the rest itself."""

from collections import Counter

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from omep.compilers.select import select_compiler
from omep.errors import OptionError
from omep.native.cpu import Cpu
from omep.options import parse_options
from tests.support import (
    assert_matches_ort,
    compiled_session,
    int64,
    integers,
    model,
    node,
    random,
    tensor,
)


@pytest.fixture
def check(calling_route, tmp_path):
    """Compares with ORT, and returns the one region's details and the nodes that onnx-mlir got."""

    def check(source, feeds, **options):
        options = {**calling_route, "dump_dir": tmp_path / "dump", "optimize": False, **options}
        (region,) = assert_matches_ort(source, feeds, atol=1e-4, **options).report().regions
        stages = [onnx.load(path) for path in (tmp_path / "dump").rglob("r*s?.onnx")]
        assert stages
        given = Counter(n.op_type for one in stages for n in one.graph.node if not n.domain)
        return region.details, given

    return check


def gelu(x, y):
    return [
        node("Div", f"{x} root", f"{y}1"),
        node("Erf", f"{y}1", f"{y}2"),
        node("Add", f"{y}2 one", f"{y}3"),
        node("Mul", f"{x} {y}3", f"{y}4"),
        node("Mul", f"{y}4 half", y),
    ]


def test_a_layer_is_one_call_with_its_bias_activation_and_residual(check):
    nodes = [
        *(node("MatMul", "x w1", "a"), node("Add", "bias a", "b"), *gelu("b", "c")),
        *(node("MatMul", "c w2", "d"), node("Add", "d x", "e")),
        node("LayerNormalization", "e bias", "f"),
        *(node("MatMul", "f w3", "g"), node("Add", "g f", "y")),
    ]
    constants = {f"w{i}": random(56, 56, seed=i) / 7 for i in (1, 2, 3)}
    constants |= {"bias": random(56), "root": np.float32(2**0.5)}
    constants |= {"one": np.float32(1), "half": np.float32(0.5)}
    feeds = [{"x": random(*rows, 56)} for rows in ((2, 19), (1, 1), (0, 3))]
    details, given = check(model(nodes, {"x": ["n", "m", 56]}, "y", constants), feeds)
    assert details["calls"] == 3
    assert details["called_nodes"] == {"MatMul": 3, "Add": 4, "Div": 1, "Erf": 1, "Mul": 2}
    assert "f32_gemm" in details["kernels"]
    assert "LayerNormalization" in given
    assert not {"MatMul", "Erf"} & given.keys()


def test_attention_is_one_call_that_reads_its_heads_in_place(check):
    heads = [node("Reshape", f"{name} split", f"{name}4") for name in "qkv"]
    nodes = [
        *heads,
        node("Transpose", "q4", "qt", perm=[0, 2, 1, 3]),
        node("Transpose", "k4", "kt", perm=[0, 2, 3, 1]),
        node("Transpose", "v4", "vt", perm=[0, 2, 1, 3]),
        node("Mul", "qt scale", "scaled"),
        node("MatMul", "scaled kt", "scores"),
        node("Shape", "scores", "shape"),
        node("Add", "scores mask", "masked"),
        node("Softmax", "masked", "weights"),
        node("MatMul", "weights vt", "mixed"),
        node("Transpose", "mixed", "y", perm=[0, 2, 1, 3]),
    ]
    inputs = {"q": ["n", "m", 32], "k": ["n", "l", 32], "v": ["n", "l", 32]}
    constants = {"split": int64(0, 0, 2, 16), "scale": np.float32(0.25)}
    source = model(nodes, inputs | {"mask": ["n", 1, 1, "l"]}, "y shape", constants)
    feeds = [
        {"q": random(n, m, 32), "k": random(n, keys, 32, seed=1), "v": random(n, keys, 32, seed=2)}
        | {"mask": random(n, 1, 1, keys)}
        for n, m, keys in ((2, 21, 21), (1, 1, 70))
    ]
    details, given = check(source, feeds)
    assert (details["calls"], details["kernels"]) == (1, ["attention"])
    assert not {"MatMul", "Softmax", "Transpose"} & given.keys()


def test_images_stay_channels_last_between_convolutions(check):
    nodes = [
        *(node("Conv", "x w1 b", "a", pads=[1] * 4), node("Relu", "a", "stem")),
        node("MaxPool", "stem", "small", kernel_shape=[2, 2], strides=[2, 2]),
        *(node("Conv", "small w2", "c", pads=[1] * 4), node("Add", "c small", "block")),
        # Squeeze and excite, and a concatenation, are onnx-mlir's.
        node("GlobalAveragePool", "block", "mean"),
        *(node("Conv", "mean w3", "d"), node("Sigmoid", "d", "gate")),
        *(node("Mul", "block gate", "gated"), node("Sub", "gated column", "shifted")),
        node("Concat", "shifted small", "both", axis=-3),
        node("Shape", "both", "shape"),
        node("ConvTranspose", "both w4", "y", strides=[2, 2]),
    ]
    constants = {"w1": random(16, 3, 3, 3), "w2": random(16, 16, 3, 3) / 12, "b": random(16)}
    constants |= {"w3": random(16, 16, 1, 1) / 9, "w4": random(32, 4, 2, 2) / 6}
    constants |= {"column": random(16, 1, 1)}
    feeds = [{"x": random(*shape)} for shape in ((2, 3, 20, 14), (1, 3, 3, 5))]
    details, given = check(model(nodes, {"x": ["n", 3, "h", "w"]}, "y shape", constants), feeds)
    assert details["calls"] == 5
    assert {"ReduceMean", "Concat", "Sub"} <= given.keys()
    assert not {"Conv", "ConvTranspose", "MaxPool", "Transpose"} & given.keys()


def test_a_value_that_others_read_is_stored_in_onnxs_layout_too(check):
    nodes = [
        *(node("Conv", "x w", "a"), node("Relu", "a", "b"), node("Conv", "b w", "c")),
        *(node("Add", "b row", "d"), node("Softmax", "b", "e", axis=1)),
    ]
    inputs = {"x": ["n", 8, "m"], "row": ["m"]}
    feed = {"x": random(2, 8, 11), "row": random(11)}
    details, _ = check(model(nodes, inputs, "a c d e", {"w": random(8, 8, 1)}), feed)
    assert details["called_nodes"] == {"Conv": 2}


def test_calls_work_on_both_sides_of_a_check_of_indices(check):
    nodes = [
        node("MatMulInteger", "x w", "sums"),
        node("Mod", "sums rows", "ids"),
        node("Gather", "table ids", "vectors"),
        node("Gemm", "vectors square bias", "y", transB=1, alpha=0.5),
    ]
    constants = {"w": integers(np.int8, 24, bits=5), "rows": np.int32(7), "table": random(7, 20)}
    constants |= {"square": random(20, 20), "bias": random(20)}
    source = model(nodes, [tensor("x", ["n", 24], np.uint8)], "y", constants)
    details, _ = check(source, {"x": integers(np.uint8, 5, 24)})
    assert (details["calls"], details["stages"]) == (2, 2)


def test_bad_input_fails_one_run_before_any_kernel(calling_route):
    source = model([node("MatMul", "a b", "y")], {"a": ["m", "k"], "b": ["l", "n"]}, "y")
    good = {"a": random(3, 4), "b": random(4, 5)}
    session = assert_matches_ort(source, good, **calling_route)
    with pytest.raises((Fail, InvalidArgument), match="dimension mismatch"):
        session.run(None, good | {"b": random(3, 5)})
    np.testing.assert_allclose(session.run(None, good)[0], good["a"] @ good["b"], atol=1e-5)


LAYER = model(
    [node("MatMul", "x w", "h"), node("Softmax", "h", "y")],
    {"x": ["n", 24]},
    "y",
    {"w": random(24, 24)},
)


def test_the_report_says_who_did_what(doubles):
    report = compiled_session(LAYER, **doubles | {"kernels": "omep"}).report()
    assert "by the onnx-mlir compiler, whose code calls omep's kernels for 1 of" in report.summary()
    assert "built by the embedded compiler, compute 1 MatMul." in str(report)
    assert "onnx-mlir's own code computes 1 Softmax." in str(report)
    assert "kernels" not in str(compiled_session(LAYER, **doubles).report())


@pytest.mark.parametrize(
    ("options", "environment", "calls_out"),
    [
        ({}, {}, True),
        ({"kernels": "onnx-mlir"}, {}, False),
        ({"compile_options": "--maccel=NNPA"}, {}, False),
        ({"compile_options": "-maccel NNPA"}, {}, False),
        ({"compile_options": "--maccel=NONE"}, {}, True),
        ({}, {"ONNX_MLIR_FLAGS": "-O3 --maccel=NNPA"}, False),
        ({"kernels": "omep", "compile_options": "--maccel=NNPA"}, {}, True),
    ],
)
def test_auto_calls_out_where_omep_has_kernels(
    double, monkeypatch, options, environment, calls_out
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)

    def identity(**more):
        return select_compiler(parse_options(double.options | options | more)).identity()

    assert identity(kernels="omep") != identity(kernels="onnx-mlir")
    assert identity() == identity(kernels="omep" if calls_out else "onnx-mlir")


def test_auto_leaves_other_architectures_to_onnx_mlir(double, monkeypatch):
    monkeypatch.setattr("omep.compilers.onnx_mlir.compiler.host_cpu", lambda: Cpu("s390x"))
    auto, alone = (
        select_compiler(parse_options(double.options | {"kernels": kernels})).identity()
        for kernels in ("auto", "onnx-mlir")
    )
    assert auto == alone


def test_onnx_mlirs_kernels_need_onnx_mlir():
    with pytest.raises(OptionError, match="set compiler=onnx-mlir too"):
        compiled_session(LAYER, kernels="onnx-mlir")
