"""Weights of 4 and 8 bits with a scale for each block."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from tests.compilers.embedded.doubles import vnni_double
from tests.compilers.embedded.emulation import compile_for
from tests.compilers.embedded.expressions import (
    NAN,
    Model,
    calls,
    check,
    check_errors,
    dynamic,
    fed,
    follows_recent_ort,
    on_this_cpu,
    op,
    printed,
    refusals,
)
from tests.support import integers, random

ROWS = [0, 1, 2, 3, 5, 6, 7, 8, 9, 13, 17, 18, 41]
#: Bits, block, zero points, K and N.
FORMATS = [
    (4, 32, False, 100, 217),
    (4, 16, True, 40, 7),
    (4, 128, True, 3000, 49),
    (8, 32, False, 64, 200),
    (8, 64, True, 70, 33),
]
#: With these N, bfloat16 holds the scales.
NARROW_SCALES = (217, 33)


def packed(values, bits):
    """Along the last axis, lowest bits first."""
    share = 8 // bits
    values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % share)])
    return sum(values[..., i::share] << i * bits for i in range(share)).astype(np.uint8)


class Blocks:
    def __init__(self, bits, block, has_zero, k, n, dtype=np.float32):
        blocks, rng = -(-k // block), np.random.default_rng([bits, block, k, n])
        self.attributes = {"K": k, "N": n, "bits": bits, "block_size": block}
        self.values = rng.integers(0, 2**bits, (n, blocks, block))
        self.scales = (rng.normal(size=(n, blocks)) / 2**bits).astype(dtype)
        self.zeros = rng.integers(0, 2**bits, (n, blocks)) if has_zero else None
        if n in NARROW_SCALES:
            self.scales = self.scales.astype(ml_dtypes.bfloat16).astype(dtype)

    @property
    def real(self):
        zeros = 2 ** (self.attributes["bits"] - 1) if self.zeros is None else self.zeros[..., None]
        real = (self.values - zeros) * self.scales[..., None].astype(float)
        return real.reshape(len(real), -1)[:, : self.attributes["K"]].T

    def times(self, a, level, bias=None):
        bits = self.attributes["bits"]
        zeros = None if self.zeros is None else packed(self.zeros, bits)
        operands = packed(self.values, bits), self.scales, zeros, None, bias
        return op(
            "MatMulNBits",
            a,
            *operands,
            accuracy_level=level,
            domain="com.microsoft",
            **self.attributes,
        )


def on_the_grid(rows, k, block):
    """Activations that 8 bits hold exactly, with a scale of their own in each block."""
    a = np.random.default_rng([rows, k]).integers(-127, 128, (rows, k)).astype(np.float32)
    a[:, ::block] = 127
    return a * 2.0 ** (np.arange(k) // block % 3 - np.arange(rows)[:, None] % 2 - 7).astype("f4")


def assert_close(got, wanted, tolerance=2e-6):
    np.testing.assert_allclose(got, wanted, 0, tolerance * np.abs(wanted).max(initial=1))


@pytest.mark.parametrize("level", [0, 4])
def test_every_format_at_every_tile_edge(level):
    check_formats(FORMATS, level, on_this_cpu)


@pytest.mark.parametrize("level", [0, 4])
def test_the_tile_edges_of_every_machine(machine, level):
    """One format, for a kernel of another CPU's geometry is slow to build."""
    check_formats([(4, 16, True, 100, 217)], level, machine)


def test_the_vnni_form_on_a_double_of_its_instruction():
    with vnni_double():
        check_formats([(4, 64, False, 200, 217), FORMATS[4]], 4, on_this_cpu)


def check_formats(formats, level, machine):
    weights = [Blocks(*row) for row in formats]
    inputs = [fed(*(on_the_grid(m, k, block) for m in ROWS)) for _, block, _, k, _ in formats]
    biases = [random(n) for *_, n in formats]
    whole = Model(w.times(a, level, c) for w, a, c in zip(weights, inputs, biases, strict=True))
    session = machine(whole.proto)
    for feed in whole.feeds():
        for got, a, w, c in zip(
            session.run(None, feed), feed.values(), weights, biases, strict=True
        ):
            assert_close(got, a @ w.real + c)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_sums_do_not_overflow(bits):
    weights = Blocks(bits, 256, True, 512, 16)
    weights.values[:], weights.zeros[:] = 2**bits - 1, 0
    a = np.repeat(np.float32([[1], [-1]] * 4), 512, axis=1)
    whole = Model([weights.times(fed(a), 4)])
    assert_close(on_this_cpu(whole.proto).run(None, *whole.feeds())[0], a @ weights.real)


def test_activations_are_quantized_as_in_ort_and_only_where_the_model_allows():
    weights, a = Blocks(4, 32, False, 96, 40), fed((2, 1, 96), (1, 19, 96))
    for level in range(5):
        assert calls([weights.times(a, level)], "nbits_int8_gemm_4_32_0_f32") == (level == 4)
    check([weights.times(a, 4), weights.times(a, 0), weights.times(fed((96,)), 4)], tolerance=1e-4)


def test_a_row_that_is_not_finite_or_all_zeros_leaves_the_others_alone():
    weights, a = Blocks(4, 32, False, 96, 40), on_the_grid(7, 96, 32)
    a[1, 40], a[2], a[3] = NAN, 0, 1e-42
    whole = Model([weights.times(fed(a), 4)])
    (got,) = on_this_cpu(whole.proto).run(None, *whole.feeds())
    assert np.isnan(got[1]).all()
    assert_close(np.delete(got, 1, 0), np.delete(a, 1, 0) @ weights.real)


def test_float16_scales_and_zero_points_that_are_floats(tmp_path):
    halves, a = Blocks(4, 32, False, 96, 40, np.float16), random(5, 96).astype(np.float16)
    floats = Blocks(4, 32, True, 96, 40)
    floats.zeros = floats.zeros.astype(np.float32) + 0.25
    operands = packed(floats.values, 4), floats.scales.ravel(), floats.zeros.ravel()
    other = op(
        "MatMulNBits", fed(a.astype("f4")), *operands, domain="com.microsoft", **floats.attributes
    )
    whole = Model([halves.times(fed(a), 0), other])
    got = on_this_cpu(whole.proto, dump_dir=tmp_path).run(None, *whole.feeds())
    assert "nbits_f32_gemm_4_32_0_f16" in max(tmp_path.glob("*/*.ir")).read_text()
    assert_close(got[0], a @ halves.real, 1e-3)
    assert_close(got[1], a @ floats.real)


def test_scales_are_narrowed_only_if_every_one_stays_the_same():
    weights, a = Blocks(4, 32, False, 64, 33), on_the_grid(3, 64, 32)
    for scale in ("bf16", "f32"):
        whole = Model([weights.times(fed(a), 4)])
        assert calls(whole.results, f"nbits_int8_gemm_4_32_0_{scale}") == 1
        assert_close(on_this_cpu(whole.proto).run(None, *whole.feeds())[0], a @ weights.real)
        weights.scales[-1, -1] *= 1.003


def test_products_of_one_input_share_its_quantized_rows():
    a = fed((1, 64), (9, 64))
    results = [Blocks(4, 32, False, 64, n).times(a, 4) for n in (16, 24, 32)]
    assert calls(results, "nbits_quantize_4_32_0_f32") == 1


def test_a_wrong_inner_size_and_what_is_declined():
    weights = Blocks(4, 32, False, 64, 16)
    check_errors(weights.times(dynamic((2, 64), (2, 63)), 4))
    assert "only 4 and 8 bits" in refusals([Blocks(2, 32, False, 64, 16).times(fed((2, 64)), 0)])[0]
    weights.scales = weights.scales[1:]
    assert "the scales" in refusals([weights.times(fed((2, 64)), 0)])[0]


def test_a_blocked_dequantize_before_a_matmul_stays_narrow():
    results = []
    types = [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8]
    for dtype, has_zero, is_turned in itertools.product(types, (False, True), (False, True)):
        limits, rng = ml_dtypes.iinfo(dtype), np.random.default_rng(len(results))
        values, zero = (rng.integers(limits.min, limits.max + 1, (k, 19)) for k in (77, 3))
        operands = [values.astype(dtype), random(3, 19) / 100] + [zero.astype(dtype)] * has_zero
        operands = [x.T.copy() if is_turned else x for x in operands]
        real = op("DequantizeLinear", *operands, axis=int(is_turned), block_size=32)
        results.append(op("Gemm", fed((1, 77), (15, 77)), real, transB=int(is_turned)))
    text = printed(results)
    assert text.count("call nbits_f32_gemm") == len(results)
    assert "call pack" not in text
    check(results)


def test_blocks_along_the_other_axis_are_dequantized_whole():
    values = integers(np.int8, 5, 33, bits=4).astype(ml_dtypes.int4)
    real = op("DequantizeLinear", values, random(5, 3), axis=1, block_size=16)
    check([op("MatMul", fed((2, 5)), real), op("Add", real, fed((5, 33)))])


@follows_recent_ort
def test_gathered_rows():
    ids = dynamic(
        np.array([[0, 10, -11], [3, 3, -1]]), np.array([[11, -12, 2**40]]), np.zeros((0, 2), int)
    )
    results = []

    def gather(*operands, **attributes):
        first, *rest = operands
        results.append(
            op("GatherBlockQuantized", first, ids, *rest, domain="com.microsoft", **attributes)
        )

    for bits, has_zero in itertools.product((2, 4, 8), (False, True)):
        table = Blocks(bits, 16, has_zero, 48, 11)
        zeros = [packed(table.zeros, bits)] if has_zero else []
        gather(
            packed(table.values, bits).reshape(11, -1),
            table.scales,
            *zeros,
            bits=bits,
            block_size=16,
        )
    for dtype in (ml_dtypes.int4, ml_dtypes.uint4):
        values, zeros = (integers(np.uint8, 11, 3, n, bits=3).astype(dtype) for n in (40, 3))
        gather(values, random(11, 3, 3), zeros, block_size=16, quantize_axis=2)
        gather(
            values.swapaxes(0, 1).copy(),
            random(1, 11, 40),
            block_size=16,
            gather_axis=1,
            quantize_axis=0,
        )
    check(results)


@pytest.mark.parametrize(("cpu", "row"), [("avx2-vnni", FORMATS[4]), ("avx512-vnni", FORMATS[0])])
def test_the_vnni_form_assembles(cpu, row, tmp_path):
    """Built, not run."""
    results = [Blocks(*row).times(fed((3, row[3])), 4)]
    *_, manifest = compile_for(cpu, Model(results).proto, tmp_path)
    assert "nbits_int8_gemm_{}_{}_{:d}_bf16".format(*row) in manifest.details["kernels"]
