"""``_scaled_dot_product_efficient_attention`` and its backward pass, which torch has only for GPUs.

The arguments and results are those of the operators' schemas. Tensors are (batch, head, position,
channel), and ``logsumexp`` is padded to a multiple of 32 positions, as the GPU's is.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

_LOGSUMEXP_ALIGNMENT = 32


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    scores = _scores(query, key, attn_bias, is_causal, scale)
    seed = torch.randint(2**62, ()) if dropout_p else torch.tensor(0)
    result = _dropped(_weights(scores), dropout_p, seed) @ value.float()
    logsumexp = (
        scores.logsumexp(-1) if compute_log_sumexp else scores.new_empty(*query.shape[:2], 0)
    )
    padding = -logsumexp.shape[-1] % _LOGSUMEXP_ALIGNMENT
    logsumexp = functional.pad(logsumexp, (0, padding), value=math.inf)
    return result.to(query.dtype), logsumexp, seed, torch.tensor(0)


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    out: Tensor,
    logsumexp: Tensor,
    philox_seed: Tensor,
    philox_offset: Tensor,
    dropout_p: float,
    grad_input_mask: list[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The weights are computed again, and the seed draws the forward pass's dropout again."""
    weights = _weights(_scores(query, key, attn_bias, is_causal, scale))
    grad_weights = _dropped(grad.float() @ value.float().mT, dropout_p, philox_seed)
    grad_scores = weights * (grad_weights - (grad_weights * weights).sum(-1, keepdim=True))
    scaled = grad_scores * _scale(query, scale)
    grad_bias = grad.new_empty(0)
    if attn_bias is not None and any(grad_input_mask[3:]):
        grad_bias = grad_scores.sum_to_size(attn_bias.shape)
    return (
        (scaled @ key.float()).to(query.dtype),
        (scaled.mT @ query.float()).to(key.dtype),
        (_dropped(weights, dropout_p, philox_seed).mT @ grad.float()).to(value.dtype),
        grad_bias.to(query.dtype),
    )


def _scale(query: Tensor, scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


def _scores(
    query: Tensor, key: Tensor, bias: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    if query.dim() != 4 or query.shape[:2] != key.shape[:2]:
        raise ValueError(f"attention cannot take the shapes {[*query.shape]} and {[*key.shape]}")
    scores = query.float() @ key.float().mT * _scale(query, scale)
    if bias is not None:
        scores = scores + bias
    if is_causal:
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        scores = scores.masked_fill(~visible, -math.inf)
    return scores


def _weights(scores: Tensor) -> Tensor:
    """A softmax that gives zeros for a query that sees no key."""
    return torch.ops.aten._safe_softmax(scores, -1)


def _dropped(weights: Tensor, probability: float, seed: Tensor) -> Tensor:
    if not 0 <= probability < 1:
        raise ValueError(f"dropout_p must be at least 0 and under 1, not {probability}")
    if not probability or weights.is_meta:
        return weights
    draws = torch.rand(weights.shape, generator=torch.Generator().manual_seed(int(seed)))
    return weights * (draws >= probability) / (1 - probability)
