"""Matrix multiplication."""

from __future__ import annotations

from omep.compilers.onnx_mlir.operators.elementwise import require_scalars
from omep.compilers.onnx_mlir.program import StagedValue
from omep.compilers.onnx_mlir.site import BYTES, FLOATS, WIDE, Site, refuse_if, takes
from omep.graph import symbolic as sym
from omep.graph.model import DType
from omep.graph.symbolic import Size

_MISMATCH = "dimension mismatch between the two matrices"


def _matmul_shape(site: Site) -> list[Size]:
    guard, a, b = site.guard, site[0], site[1]
    refuse_if(not a.rank or not b.rank, "an operand is a scalar")
    refuse_if(a.rank == b.rank == 1, "onnx-mlir cannot multiply two vectors")
    guard.require_equal(a.shape[-1], b.shape[-min(b.rank, 2)], _MISMATCH)
    batch = site.broadcast([a.shape[:-2], b.shape[:-2]])
    for position, own, other in ((0, a, b), (1, b, a)):
        pairs = zip(reversed(own.shape[:-2]), reversed(batch), strict=False)
        if not all(guard.same(size, full) for size, full in pairs):
            # onnx-mlir does not broadcast batch sizes, though it adds missing ones.
            other_batch = site.dimensions(other, range(other.rank - 2))
            target = site.emit("Concat", other_batch, site.literal([1, 1]), axis=0)
            site[position] = site.emit("Expand", own, target)
    if a.rank == b.rank and not all(isinstance(guard.resolve(size), int) for size in batch):
        _share_batch_sizes(site)
    return [*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ())]


def _share_batch_sizes(site: Site) -> None:
    """onnx-mlir tiles a matmul only if it can see that both operands have one batch shape."""
    a, b = site[0], site[1]
    sizes = [site.dimensions(a if axis < b.rank - 2 else b, [axis]) for axis in range(b.rank)]
    site.guard.limit(sym.less(0, sym.product(b.shape)), "multiply empty batches")
    target = site.emit("Concat", *sizes, axis=0)
    site[1] = Site(site.program, "Reshape", [b, target]).output(b.shape)


@takes("MatMul", WIDE)
def matmul(site: Site) -> StagedValue:
    if site[0].rank == site[1].rank == 1:
        site.guard.require_equal(site[0].shape[0], site[1].shape[0], _MISMATCH)
        return site.emit("ReduceSum", site.emit("Mul", site[0], site[1]), keepdims=0)
    return site.output(_matmul_shape(site))


@takes("MatMulInteger", BYTES, limits="one zero point for the left operand")
def matmul_integer(site: Site) -> StagedValue:
    """Spelled out as onnx-mlir does it, so that the guard sees the broadcasts."""
    require_scalars(site, 2)
    operands = []
    for position in (0, 1):
        operand = site.emit("Cast", site[position], to=DType.INT32.value)
        if (zero := site.optional(position + 2)) is not None:
            refuse_if(zero.rank > 1, "the zero point has too many axes")
            operand = site.emit("Sub", operand, site.emit("Cast", zero, to=DType.INT32.value))
        operands.append(operand)
    return site.emit("MatMul", *operands)


@takes("QLinearMatMul", BYTES, limits="one scale for each tensor")
def qlinear_matmul(site: Site) -> StagedValue:
    """Spelled out, because onnx-mlir's own wraps around where it should saturate."""
    require_scalars(site, 1, 2, 4, 5, 6, 7)
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = (site[i] for i in range(8))
    sums = site.emit("Cast", site.emit("MatMulInteger", a, b, a_zero, b_zero), to=scale.dtype.value)
    scaled = site.emit("Mul", sums, site.emit("Div", site.emit("Mul", a_scale, b_scale), scale))
    return site.emit("QuantizeLinear", scaled, site.literal(1, scale.dtype), zero)


@takes("Gemm", FLOATS)
def gemm(site: Site) -> StagedValue:
    guard, a, b = site.guard, site[0], site[1]
    refuse_if(a.rank != 2 or b.rank != 2, "an operand is no matrix")
    m, k = a.shape[::-1] if site.get("transA") else a.shape
    other_k, n = b.shape[::-1] if site.get("transB") else b.shape
    guard.require_equal(k, other_k, _MISMATCH)
    if (bias := site.optional(2)) is not None:
        refuse_if(bias.rank > 2, "the bias has too many axes")
        for size, full in zip(reversed(bias.shape), (n, m), strict=False):
            fits = sym.either(sym.equal(size, 1), sym.equal(size, full))
            guard.require(fits, "the bias cannot be broadcast")
    return site.output([m, n])


@takes("Einsum", FLOATS, limits="fixed shapes; no ellipsis")
def einsum(site: Site) -> StagedValue:
    equation = site.get("equation").replace(" ", "")
    refuse_if("." in equation, "omep cannot check an equation with an ellipsis")
    operands, arrow, result = equation.partition("->")
    terms = operands.split(",")
    refuse_if([len(term) for term in terms] != [x.rank for x in site.present], "the ranks differ")
    sizes: dict[str, int] = {}
    for term, operand in zip(terms, site.present, strict=True):
        for letter, size in zip(term, operand.shape, strict=True):
            fixed = site.static(size, "shapes")
            refuse_if(sizes.setdefault(letter, fixed) != fixed, "the sizes differ")
    if not arrow:
        result = sorted(letter for letter in sizes if operands.count(letter) == 1)
    refuse_if(not set(result) <= set(sizes), "the result has an unknown axis")
    return site.output([sizes[letter] for letter in result])
