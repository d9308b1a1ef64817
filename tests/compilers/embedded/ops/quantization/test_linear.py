import contextlib
import dataclasses

import numpy as np
import pytest

from omep.compilers.embedded.compiler import EmbeddedCompiler
from omep.compilers.embedded.target import Target
from omep.errors import OmepWarning
from omep.graph.onnx_io import from_model
from omep.native.cpu import host_cpu, named_cpu
from omep.options import parse_options
from omep.planning.tuning import trial
from tests.compilers.embedded.doubles import bf16_double
from tests.support import (
    assert_matches_ort,
    compiled_session,
    integers,
    model,
    node,
    ort_session,
    provider_session,
    random,
    tensor,
)

GEOMETRIES = ["host", "16x32", "4x32"]
SHAPES = [(1, 4, 1), (3, 7, 17), (7, 33, 49), (13, 64, 100), (9, 2500, 20)]
#: These fill the tiles of AMX, with and without something left over.
SHAPES += [(16, 64, 16), (32, 128, 96), (49, 99, 151), (300, 70, 47), (63, 1100, 210)]


def geometry(name, **choices):
    choices |= {} if name == "host" else {"geometry": name}
    return trial(tuple(choices.items())) if choices else contextlib.nullcontext()


def source_of(dump):
    (path,) = dump.glob("*/region.c")
    return path.read_text()


@pytest.mark.parametrize("name", GEOMETRIES)
def test_integer_products_are_exact_at_every_tile_edge(name):
    nodes, feed, constants, wanted = [], {}, {}, {}
    for left in (np.uint8, np.int8):
        for right in (np.uint8, np.int8):
            for rows, depth, columns in SHAPES:
                i = len(nodes)
                # With 7-bit weights no CPU's instructions saturate.
                a, w = integers(left, rows, depth), integers(right, depth, columns, bits=7)
                a_zero, w_zero = integers(left, seed=i), integers(right, columns, bits=7)
                feed |= {f"a{i}": a, f"az{i}": a_zero}
                constants |= {f"w{i}": w, f"wz{i}": w_zero}
                nodes.append(node("MatMulInteger", f"a{i} w{i} az{i} wz{i}", f"y{i}"))
                wanted[f"y{i}"] = (a.astype(np.int32) - a_zero) @ (w.astype(np.int32) - w_zero)
    with geometry(name):
        session = compiled_session(model(nodes, feed, list(wanted), constants))
    for got, expected in zip(session.run(None, feed), wanted.values(), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


def test_full_range_weights_give_what_ort_gives_on_this_cpu():
    feed = {"a": integers(np.uint8, 2, 9, 96), "b": integers(np.int8, 2, 96, 5, bits=7)}
    nodes = [node("MatMulInteger", "a w", "y"), node("MatMulInteger", "a b", "batched")]
    assert_matches_ort(model(nodes, feed, "y batched", {"w": integers(np.int8, 96, 40)}), feed)


def test_dynamic_quantisation_fuses_and_follows_the_shape(tmp_path):
    nodes = [
        node("DynamicQuantizeLinear", "x", "q scale zero"),
        node("MatMulInteger", "q w zero w_zero", "sums"),
        node("Cast", "sums", "real", to=1),
        node("Mul", "scale w_scale", "both"),
        node("Mul", "real both", "y"),
    ]
    constants = {
        "w": integers(np.int8, 40, 72, bits=7),
        "w_zero": np.zeros(72, np.int8),
        "w_scale": np.abs(random(72)),
    }
    whole = model(nodes, {"x": ["batch", "length", 40]}, "y q scale zero", constants)
    samples = [random(2, 9, 40), np.abs(random(1, 1, 40)), -np.abs(random(3, 2, 40))]
    samples += [np.zeros((1, 3, 40), np.float32)]
    assert_matches_ort(whole, [{"x": x} for x in samples], dump_dir=tmp_path)
    assert "_gemm_args" in source_of(tmp_path)
    assert ".epilogue" in source_of(tmp_path)


def test_quantize_and_dequantize_round_and_saturate_as_ort_does():
    x = np.concatenate([np.arange(-300, 300) / 4, [1e3, -1e3, 1e6, -1e6] * 6])
    feed = {"x": x.astype(np.float32).reshape(4, 6, 26)}
    nodes, constants, outputs = [], {}, []
    for i, dtype in enumerate((np.uint8, np.int8, np.uint16, np.int16)):
        for j, (shape, attributes) in enumerate(
            [((), {}), ((6,), {"axis": -2}), ((4, 6, 4), {"axis": 2, "block_size": 8})]
        ):
            n = f"{i}{j}"
            constants[f"s{n}"] = (2.0 ** integers(np.int8, *shape, bits=2)).astype(np.float32)
            constants[f"z{n}"] = integers(np.uint8, *shape, bits=6).astype(dtype)
            nodes.append(node("QuantizeLinear", f"x s{n} z{n}", f"q{n}", **attributes))
            nodes.append(node("DequantizeLinear", f"q{n} s{n} z{n}", f"y{n}", **attributes))
            outputs += [f"q{n}", f"y{n}"]
    assert_matches_ort(model(nodes, feed, outputs, constants, 21), feed, optimize=False)


def quantised_pair(x_shape, w_shape, w_axis):
    constants = {
        "x_scale": np.float32(0.02),
        "x_zero": np.uint8(119),
        "w": integers(np.int8, *w_shape, bits=7),
        "w_scale": np.abs(random(w_shape[w_axis])) / 200 + np.float32(0.001),
        "w_zero": np.zeros(w_shape[w_axis], np.int8),
        "y_scale": np.float32(0.1),
        "y_zero": np.uint8(131),
    }
    nodes = [
        node("DequantizeLinear", "x x_scale x_zero", "real_x"),
        node("DequantizeLinear", "w w_scale w_zero", "real_w", axis=w_axis),
    ]
    return nodes, {"x": integers(np.uint8, *x_shape)}, constants


@pytest.mark.parametrize(
    ("op_type", "x_shape", "w_shape", "attributes", "in_integers"),
    [
        ("MatMul", (2, 5, 36), (36, 70), {}, True),
        ("Conv", (2, 5, 9, 11), (20, 5, 3, 2), {"pads": [1, 0, 2, 1], "strides": [2, 1]}, True),
        ("Conv", (1, 8, 30), (9, 8, 3), {"pads": [2, 2], "dilations": [2]}, True),
        ("Conv", (1, 16, 6, 6), (16, 1, 3, 3), {"pads": [1] * 4, "group": 16}, False),
    ],
)
def test_the_three_quantised_forms_agree_with_ort(
    op_type, x_shape, w_shape, attributes, in_integers, tmp_path
):
    nodes, feed, constants = quantised_pair(x_shape, w_shape, int(op_type == "MatMul"))
    operands = "x x_scale x_zero w w_scale w_zero y_scale y_zero"
    nodes += [
        node(op_type, "real_x real_w", "real", **attributes),
        node(f"QLinear{op_type}", operands, "bytes", **attributes),
        node(f"{op_type}Integer", "x w x_zero", "sums", **attributes),
    ]
    inputs = [tensor("x", [None, *x_shape[1:]], np.uint8)]
    whole = model(nodes, inputs, "real bytes sums", constants)
    got = compiled_session(whole, dump_dir=tmp_path).run(None, feed)
    wanted = ort_session(whole, optimize=False).run(None, feed)
    np.testing.assert_allclose(got[0], wanted[0], 1e-4, 1e-4, strict=True)
    # A value on the edge between two steps may round either way.
    differences = np.abs(got[1].astype(int) - wanted[1])
    assert differences.max() <= 1
    assert differences.mean() < 0.01
    np.testing.assert_array_equal(got[2], wanted[2], strict=True)
    source = source_of(tmp_path)
    assert ("_gemm_args" in source) == in_integers


def to_bf16(x):
    bits = x.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


@pytest.mark.parametrize(
    ("name", "amx"), [("host", "auto"), ("16x32", "off"), ("16x32", "emulated")]
)
def test_bf16_rounds_the_inputs_and_sums_in_float32(name, amx, tmp_path):
    """The dot-product instruction is emulated, unless the host has it. So is the matrix unit."""
    feed = {f"a{i}": random(rows, depth) for i, (rows, depth, _) in enumerate(SHAPES)}
    feed["a1"][1, 2] = np.nan
    weights = {f"w{i}": random(depth, columns) for i, (_, depth, columns) in enumerate(SHAPES)}
    nodes = [node("MatMul", f"a{i} w{i}", f"y{i}") for i in range(len(SHAPES))]
    whole = model(nodes, feed, [n.output[0] for n in nodes], weights)
    with geometry(name, amx="auto" if amx == "auto" else "off"), bf16_double(amx == "emulated"):
        threads = 1 if amx == "emulated" else 2
        session = compiled_session(whole, threads=threads, precision="bf16", dump_dir=tmp_path)
    assert "omep_bf16_gemm" in source_of(tmp_path)
    for got, a, w in zip(session.run(None, feed), feed.values(), weights.values(), strict=True):
        np.testing.assert_allclose(got, to_bf16(a).astype(float) @ to_bf16(w), 1e-5, 2e-4)


def test_bf16_without_the_instruction_says_so_and_runs_float32(monkeypatch):
    monkeypatch.setenv("OMEP_CPU", "portable")
    assert not Target.for_cpu(host_cpu(), {}, "bf16").multiplies_in_bf16
    whole = model([node("MatMul", "x w", "y")], {"x": [3, 40]}, "y", {"w": random(40, 20)})
    with pytest.warns(OmepWarning, match="runs in fp32"):
        assert_matches_ort(whole, {"x": random(3, 40)}, precision="bf16")


def test_auto_leaves_a_shallow_quantised_convolution_to_ort():
    nodes, feed, constants = quantised_pair((1, 32, 40, 40), (32, 32, 1, 1), 0)
    nodes += [
        node("Conv", "real_x real_w", "real"),
        node("QuantizeLinear", "real y_scale y_zero", "y"),
    ]
    report = provider_session(model(nodes, feed, "y", constants), placement="auto").report()
    assert not report.regions


@pytest.mark.parametrize(
    ("cpu", "kernels"),
    [
        ("avx2-vnni", {"u8s8_gemm", "f32_gemm"}),
        ("avx512", {"u8s8_gemm", "s16s8_gemm", "f32_gemm"}),
        ("avx512-bf16", {"u8s8_gemm", "bf16_gemm"}),
    ],
)
def test_the_dot_product_instructions_of_other_cpus_assemble(cpu, kernels, tmp_path):
    """Built, not run."""
    feed = {"u": integers(np.uint8, 3, 40), "s": integers(np.int8, 3, 40), "x": random(3, 40)}
    nodes = [node("MatMulInteger", f"{name} w", f"{name}w") for name in "us"]
    outputs = [tensor(name, [3, 80], np.int32) for name in ("uw", "sw")] + [tensor("y", [3, 80])]
    constants = {"w": integers(np.int8, 40, 80), "real": random(40, 80)}
    region = from_model(model([*nodes, node("MatMul", "x real", "y")], feed, outputs, constants))
    options = parse_options({"precision": "bf16" if "bf16" in cpu else "fp32"})
    target = dataclasses.replace(named_cpu(cpu), has_amx="bf16" in cpu)
    manifest = EmbeddedCompiler(options, target).compile(region, tmp_path, 300)
    assert set(manifest.details["kernels"]) - {"pack"} == kernels
