"""The operators that ORT's own optimiser fuses, as they are found in models that it has saved."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from omep.compilers.embedded.builder import Builder, UnsupportedError
from omep.compilers.embedded.ir.arithmetic import compute
from omep.compilers.embedded.ir.tensor import Tensor
from omep.compilers.embedded.ops.linalg.matmul import lower_gemm, matmul
from omep.compilers.embedded.ops.math.activations import gelu, swish
from omep.compilers.embedded.ops.math.reductions import mean
from omep.compilers.embedded.ops.nn.normalization import inverse_root_mean_square, scale_and_shift
from omep.compilers.embedded.ops.registry import (
    MICROSOFT,
    NEWEST_OPSET,
    OPERATORS,
    Operation,
    Reads,
    operator,
)
from omep.graph.model import DType

#: Those that ORT fuses into a Gemm.
_ACTIVATIONS = frozenset(
    {"Elu", "HardSigmoid", "LeakyRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh"}
    | {"ThresholdedRelu"}
)


def _along_rows(b: Builder, vector: Tensor, x: Tensor) -> Tensor:
    """A vector as long as the rows, in the shape of the whole."""
    if vector.rank != 1 or x.rank == 0:
        raise UnsupportedError("a scale or a bias is no vector")
    b.require_equal(vector.shape[0], x.shape[-1], "the sizes of a vector and a row", argument=True)
    return vector.restrided(x.shape, lambda strides: (*[0] * (x.rank - 1), *strides))


def with_bias(b: Builder, x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x.map("add", _along_rows(b, bias, x).expr)


@operator("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def lower_gelu(b: Builder, op: Operation) -> Tensor:
    op.require_types(DType.FLOAT32)
    x = with_bias(b, op[0], op.optional(1))
    return Tensor(x.shape, gelu(x.expr, by_tanh=op.type == "FastGelu"))


@operator("QuickGelu", domain=MICROSOFT)
def lower_quick_gelu(b: Builder, op: Operation) -> Tensor:
    op.require_types(DType.FLOAT32)
    return Tensor(op[0].shape, swish(op[0].expr, op.attribute("alpha", 1.702)))


@operator("FusedMatMul", "TransposeMatMul", reads=Reads.MEMORY, domain=MICROSOFT)
def lower_fused_matmul(b: Builder, op: Operation) -> Tensor:
    op.require_types(DType.FLOAT32)

    def operand(x: Tensor, side: str) -> Tensor:
        if x.rank < 2:
            raise UnsupportedError("an operand is no matrix")
        if op.attribute(f"transBatch{side}", 0):
            if x.rank < 3 or op[0].rank != op[1].rank:
                raise UnsupportedError("the ranks do not allow transposing the batch")
            x = x.permuted([*range(1, x.rank - 1), 0, x.rank - 1])
        return x.swapped(-1, -2) if op.attribute(f"trans{side}", 0) else x

    product = matmul(b, operand(op[0], "A"), operand(op[1], "B"))
    return product.map("mul", op.attribute("alpha", 1.0))


@operator("FusedGemm", reads=Reads.MEMORY, domain=MICROSOFT)
def lower_fused_gemm(b: Builder, op: Operation) -> Tensor | Sequence[Tensor | None]:
    op.require_types(DType.FLOAT32)
    name = op.attribute("activation", "")
    if name not in _ACTIVATIONS:
        raise UnsupportedError("the activation is not supported")
    given = op.node.attributes.items()
    settings = {k.removeprefix("activation_"): v for k, v in given if k.startswith("activation_")}
    node = replace(op.node, op_type=name, attributes=settings)
    return OPERATORS["", name].lower(b, Operation(node, NEWEST_OPSET, (lower_gemm(b, op),)))


@operator(
    "SkipLayerNormalization",
    "SkipSimplifiedLayerNormalization",
    reads=Reads.MEMORY,
    domain=MICROSOFT,
)
def lower_skip_norm(b: Builder, op: Operation) -> list[Tensor | None]:
    op.require_types(DType.FLOAT32)
    x, skip, centres = op[0], op[1], op.type == "SkipLayerNormalization"
    if not 2 <= skip.rank <= x.rank <= 3:
        raise UnsupportedError("the ranks are not 2 or 3")
    for axis in (-2, -1):
        b.require_equal(x.shape[axis], skip.shape[axis], "sizes of input and skip", argument=True)
    skip = skip.restrided((*skip.shape[:-2], *x.shape[-2:]), lambda strides: strides)
    total = x.map("add", b.broadcast_one_way(skip, x.shape).expr)
    total = with_bias(b, total, op.optional(4 if centres else 3))
    if op.wants(3):
        total = b.in_memory(total)
    axes = [x.rank - 1]
    centred = total.map("sub", mean(b, total, axes).expr) if centres else total
    inverse = inverse_root_mean_square(b, centred, axes, op.attribute("epsilon", 1e-12))
    normal = Tensor(x.shape, compute("mul", centred.expr, inverse.expr))
    shift = _along_rows(b, op[3], x) if centres and op.optional(3) is not None else None
    return [scale_and_shift(b, normal, _along_rows(b, op[2], x), shift), None, None, total]
