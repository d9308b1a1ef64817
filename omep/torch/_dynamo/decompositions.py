"""How AOT autograd breaks torch's operators into ones that export and compile well."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from omep.torch._aten.names import ATTENTION
from omep.torch._dynamo import attention
from omep.torch._export.support import has_fixed_heads
from omep.torch._values import (
    axis_order,
    expression,
    inverse,
    shape_of,
    tensors_in,
    unsupported_tensor,
)

aten = torch.ops.aten
Decomposition = Callable[..., Any]

FUSED_ATTENTION = {
    ATTENTION: attention.forward,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: attention.backward,
}

#: Their decompositions are gathers and scatters of single elements: far slower than the
#: operator itself, whether it then has an ONNX form or runs in torch.
_KEPT_WHOLE = (
    aten.embedding_dense_backward,
    aten.index_add,
    aten.index_copy,
    aten.index_fill,
    aten.im2col,
    aten.col2im,
    aten.unfold_backward,
    aten.max_unpool2d,
    aten.max_unpool3d,
    aten.reflection_pad1d_backward,
    aten.reflection_pad2d_backward,
    aten.reflection_pad3d_backward,
    aten._upsample_bilinear2d_aa,
    aten._upsample_bicubic2d_aa,
    # These decompositions give other numbers than the operators do.
    aten.bernoulli,
    aten.grid_sampler_2d,
    aten.linspace,
    aten.logspace,
)
#: Their ONNX forms have no outputs for the statistics, or wrong ones, or lose NaN.
_NORMS = (
    aten.native_batch_norm,
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten.native_group_norm,
    aten.linalg_vector_norm,
)
#: Their ONNX forms serve until a backward pass reads the statistics.
_NORMS_IN_TRAINING = (aten.native_layer_norm, aten._native_batch_norm_legit_no_training)
_LONGEST_LAYER_NORM = 16384


@functools.cache
def decomposition_table(training: bool, fused_attention: bool) -> dict[Any, Decomposition]:
    table = {
        operator: decomposition
        for operator, decomposition in core_aten_decompositions().items()
        if operator.overloadpacket not in _KEPT_WHOLE and operator not in FUSED_ATTENTION
    }
    table |= get_decompositions([*_NORMS, *(_NORMS_IN_TRAINING if training else ())])
    table |= {
        aten.as_strided.default: _as_strided,
        aten.cat.default: _cat,
        aten.expm1.default: _expm1,
        aten.log1p.default: _log1p,
        aten.sign.default: _sign,
        aten.max.default: _extreme(torch.amax, torch.argmax),
        aten.max.dim: _extreme(torch.amax, torch.argmax),
        aten.min.default: _extreme(torch.amin, torch.argmin),
        aten.min.dim: _extreme(torch.amin, torch.argmin),
        aten.native_dropout.default: _dropout,
        aten.nll_loss_backward.default: _nll_loss_backward,
        aten.slice_scatter.default: _slice_scatter,
        aten.split_with_sizes.default: _split_with_sizes,
        aten.squeeze.default: _squeeze,
        aten.squeeze.dim: _squeeze,
        aten.squeeze.dims: _squeeze,
        aten._adaptive_avg_pool2d.default: _adaptive_avg_pool2d,
        aten.var.correction: _var,
        aten.var_mean.correction: _var_mean,
        aten._safe_softmax.default: _safe_softmax,
    }
    if not training:
        table[aten.native_layer_norm.default] = _long_layer_norm
    if not fused_attention:
        table |= FUSED_ATTENTION
        if not training:
            table[ATTENTION] = _attention_in_inference
    return {operator: _where_compilable(function) for operator, function in table.items()}


def _where_compilable(decomposition: Decomposition) -> Decomposition:
    """An operator that will run in torch anyway is faster, and more exact, in one piece."""

    def decompose(*args: Any, **kwargs: Any) -> Any:
        if any(map(unsupported_tensor, tensors_in([args, list(kwargs.values())]))):
            return NotImplemented
        return decomposition(*args, **kwargs)

    return decompose


def _attention_in_inference(query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Left whole where it can be: the export spells it out once, and a trace for every layer."""
    if has_fixed_heads(query, key):
        return NotImplemented
    return attention.forward(query, key, *args, **kwargs)


def _long_layer_norm(tensor: Tensor, shape: Sequence[int], *args: Any) -> Any:
    """Spelled out where its statistics are long sums, which LayerNormalization lets drift."""
    if statically_known_true(math.prod(shape) <= _LONGEST_LAYER_NORM):
        return NotImplemented
    spelled_out = get_decompositions([aten.native_layer_norm])[aten.native_layer_norm.default]
    return spelled_out(tensor, shape, *args)


def _as_strided(
    tensor: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Any:
    """A Reshape, where it is no more than that, as in torch's own group norm."""
    row_major = [math.prod(size[axis + 1 :]) for axis in range(len(size))]
    pairs = [(tensor.numel(), math.prod(size)), *zip(stride, row_major, strict=True)]
    if storage_offset is None and all(statically_known_true(a == b) for a, b in pairs):
        return tensor.view(size) if tensor.is_contiguous() else NotImplemented
    return NotImplemented


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """Drop empty operands, such as a key-value cache before its first token."""
    filled = [tensor for tensor in tensors if 0 not in shape_of(tensor)]
    if len(filled) in (0, len(tensors)) or len({tensor.dtype for tensor in tensors}) > 1:
        return NotImplemented
    return torch.cat(filled, dim)


def _expm1(tensor: Tensor) -> Tensor:
    """The exporter's ``exp(x) - 1`` loses every digit near zero."""
    return (tensor * 0.5).tanh() * (tensor.exp() + 1)


def _log1p(tensor: Tensor) -> Tensor:
    """The exporter's ``log(1 + x)``, corrected by what the sum rounded away."""
    total = tensor + 1.0
    exact = (total == 1) | (total == math.inf)
    return torch.where(exact, tensor, total.log() * (tensor / (total - 1)))


def _sign(tensor: Tensor) -> Any:
    """Zero for NaN, where ONNX gives NaN."""
    if not tensor.is_floating_point():
        return NotImplemented
    return (tensor > 0).to(tensor.dtype) - (tensor < 0).to(tensor.dtype)


def _extreme(value: Decomposition, place: Decomposition) -> Decomposition:
    """``max`` and ``min`` as the reductions that ``_corrections`` makes keep NaN."""

    def decompose(tensor: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        if not tensor.is_floating_point():
            return NotImplemented
        if dim is None:
            return value(tensor)
        return value(tensor, dim, keepdim), place(tensor, dim, keepdim)

    return decompose


def _dropout(tensor: Tensor, p: float, train: bool | None) -> Any:
    """Draw the mask from the shape alone, so that torch can draw it before compiled code runs."""
    if train is False or not isinstance(p, float) or not 0 < p < 1:
        return NotImplemented
    # Eager mode draws in the order of the tensor's strides, whatever gaps they leave.
    order = axis_order(torch.empty_like(tensor)) or range(tensor.dim())
    blank = tensor.new_empty([tensor.shape[axis] for axis in order], dtype=torch.bool)
    kept = aten.bernoulli.p(blank, 1 - p).permute(inverse(order))
    return tensor * (kept.to(tensor.dtype) * (1 / (1 - p))), kept


def _nll_loss_backward(
    grad: Tensor,
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    """A comparison in place of torch's scatter, so that it fuses with softmax's gradient."""
    if reduction == 1:  # the mean
        grad = grad / total_weight
    if scores.dim() == 2:
        target = target.unsqueeze(-1)
        grad = grad.unsqueeze(-1) if grad.dim() else grad
    if weight is not None:
        grad = grad * weight
    classes = torch.arange(scores.shape[-1], device=scores.device)
    return torch.where((classes == target) & (target != ignore_index), -grad, 0.0)


def _slice_scatter(
    base: Tensor,
    part: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Any:
    """A Concat, where the exporter would write a ScatterND between two Transposes."""
    start = start or 0
    if step != 1 or not isinstance(start, int) or base.dtype != part.dtype:
        return NotImplemented
    if not base.is_contiguous() or expression(base.storage_offset()) != 0:
        return NotImplemented
    before = aten.slice(base, dim, 0, start)
    after = aten.slice(base, dim, before.shape[dim] + part.shape[dim])
    return torch.cat([before, part, after], dim).contiguous()


def _split_with_sizes(tensor: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    """Slices, where the exporter would write a sequence."""
    parts, start = [], 0
    for size in sizes:
        parts.append(aten.slice(tensor, dim, start, start + size))
        start = start + size
    return parts


def _squeeze(tensor: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    """A Reshape: ONNX's Squeeze rejects an axis that is not of size 1, where torch skips it."""
    rank = tensor.dim()
    axes = range(rank) if dim is None else [dim] if isinstance(dim, int) else dim
    named = {axis % max(rank, 1) for axis in axes}
    sizes = enumerate(tensor.shape)
    return tensor.view([n for axis, n in sizes if not (axis in named and guard_or_false(n == 1))])


def _adaptive_avg_pool2d(tensor: Tensor, size: Sequence[int]) -> Any:
    """A plain pool, where the windows are all alike."""
    pairs = list(zip(tensor.shape[-2:], size, strict=True))
    if all(type(old) is type(new) is int and new and old % new == 0 for old, new in pairs):
        return torch.nn.functional.avg_pool2d(tensor, [old // new for old, new in pairs])
    return NotImplemented


def _var_mean(
    tensor: Tensor,
    dim: Sequence[int] | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> Any:
    if tensor.dim() == 0 or 0 in shape_of(tensor):
        return NotImplemented
    axes = list(dim or range(tensor.dim()))
    mean = tensor.mean(axes, keepdim=True)
    centred = tensor - mean
    correction = 1 if correction is None else correction
    if correction == 0:
        variance = (centred * centred).mean(axes, keepdim=keepdim)
    else:
        count = math.prod(tensor.shape[axis] for axis in axes)
        freedom = torch.sym_max(count - correction, 0)
        variance = (centred * centred).sum(axes, keepdim=keepdim) / freedom
    return variance, mean if keepdim else mean.squeeze(axes)


def _var(*args: Any, **kwargs: Any) -> Any:
    both = _var_mean(*args, **kwargs)
    return both if both is NotImplemented else both[0]


def _safe_softmax(scores: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """A softmax that gives zeros for a row of minus infinities."""
    weights = scores.softmax(dim, dtype)
    blind = (scores != -math.inf).to(weights.dtype).sum(dim, keepdim=True) == 0
    return torch.where(blind, 0.0, weights)
