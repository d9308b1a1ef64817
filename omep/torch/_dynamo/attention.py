"""Scaled-dot-product attention, both directions, as MatMul, mask, Softmax and MatMul.

The exporter's own form of the CPU flash kernel returns zeros for ``logsumexp``, which spoils
any backward pass that reads it. These forms are exact, and the backward one never reads it.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from omep.torch._values import axis_order, inverse

#: Batch, position, head, channel: how torch's kernel lays out its gradients.
_GRADIENT_ORDER = (0, 2, 1, 3)


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    if dropout_p:
        return NotImplemented
    key, value = _share_heads(key, query), _share_heads(value, query)
    scores, blind = _scores(query, key, is_causal, attn_mask, scale)
    result = scores.softmax(-1) @ value
    if blind is not None:
        result = torch.where(blind, 0.0, result)
    return _laid_out(result, axis_order(query)), _laid_out(scores.logsumexp(-1), (0, 2, 1))


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    if dropout_p:
        return NotImplemented
    keys, values = _share_heads(key, query), _share_heads(value, query)
    scores, blind = _scores(query, keys, is_causal, attn_mask, scale)
    weights = scores.softmax(-1)
    if blind is not None:
        grad = torch.where(blind, 0.0, grad)
    grad_weights = grad @ values.mT
    grad_scores = weights * (grad_weights - (grad * out).sum(-1, keepdim=True))
    grad_scores = grad_scores * _scale(query, scale)
    gradients = (
        grad_scores @ keys,
        _sum_shared_heads(grad_scores.mT @ query, key),
        _sum_shared_heads(weights.mT @ grad, value),
    )
    return tuple(_laid_out(gradient, _GRADIENT_ORDER) for gradient in gradients)


def _scale(query: Tensor, scale: float | None) -> Any:
    return torch.sym_float(query.shape[-1]) ** -0.5 if scale is None else scale


def _scores(
    query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor | None]:
    """The masked scores, and the rows whose mask hides every key, where torch returns zeros.

    Such rows are found in the mask alone, so that nothing stands between Softmax and MatMul.
    """
    scores = (query @ key.mT) * _scale(query, scale)
    if is_causal:
        rows = torch.arange(query.shape[-2], device=query.device).unsqueeze(-1)
        visible = torch.arange(key.shape[-2], device=query.device) <= rows
        if mask is None:
            return torch.where(visible, scores, -math.inf), None
        mask = torch.where(visible, mask, -math.inf)
    if mask is None:
        return scores, None
    blind = (mask != -math.inf).to(mask.dtype).sum(-1, keepdim=True) == 0
    return scores + torch.where(blind, 0.0, mask), blind


def _share_heads(tensor: Tensor, query: Tensor) -> Tensor:
    """Repeat each head of grouped-query attention for the queries that share it."""
    batch, heads, length, channels = tensor.shape
    if heads == query.shape[1]:
        return tensor
    repeated = tensor.unsqueeze(2).expand(batch, heads, query.shape[1] // heads, length, channels)
    return repeated.flatten(1, 2)


def _sum_shared_heads(gradient: Tensor, like: Tensor) -> Tensor:
    heads = like.shape[1]
    return gradient if gradient.shape[1] == heads else gradient.unflatten(1, (heads, -1)).sum(2)


def _laid_out(tensor: Tensor, order: tuple[int, ...] | None) -> Tensor:
    """The views that follow in the graph were traced against the strides of torch's kernel."""
    return tensor if order is None else tensor.permute(order).contiguous().permute(inverse(order))
