"""Scaled dot-product attention, in the spelling that the `raise-attention` pass recognises."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from irconv.frontends.pytorch.aten.helpers import always
from irconv.frontends.pytorch.aten.registry import aten, decomposition


@decomposition(aten.scaled_dot_product_attention)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A query that may see no key gives zeros, as in PyTorch."""
    if enable_gqa:
        key, value = (_repeat_heads(x, query.shape[-3]) for x in (key, value))
    size = query.shape[-1]
    if scale is None and isinstance(size, int):
        scale = 1 / math.sqrt(max(size, 1))
    factor = torch.scalar_tensor(size).rsqrt() if scale is None else scale
    scores = torch.matmul(query * factor, key.transpose(-2, -1))
    if is_causal:
        rows, columns = torch.arange(query.shape[-2]), torch.arange(key.shape[-2])
        scores = scores + _bias(rows.unsqueeze(1) >= columns, scores)
    if attn_mask is not None:
        scores = scores + _bias(attn_mask, scores)
    shares = scores.softmax(-1)
    if attn_mask is not None:
        shares = torch.where(shares.isnan(), shares.new_zeros(()), shares)
    if dropout_p:
        shares = aten.native_dropout(shares, dropout_p, True)[0]
    return torch.matmul(shares, value)


@decomposition(aten._scaled_dot_product_flash_attention_for_cpu)
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The form in a program that was saved decomposed. Only backward reads the second result."""
    y = attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=True)
    return y, query.new_zeros(query.shape[:-1])


def _bias(mask: Tensor, scores: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        return mask.to(scores.dtype)
    zero, shut = (torch.scalar_tensor(fill, dtype=scores.dtype) for fill in (0, -math.inf))
    return torch.where(mask, zero, shut)


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    *batch, own, length, size = x.shape
    if always(own == heads):
        return x
    repeated = x.unsqueeze(-3).expand(*batch, own, heads // own, length, size)
    return repeated.reshape(*batch, heads, length, size)
