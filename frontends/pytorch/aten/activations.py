"""Activations, softmax, dropout and noise."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from irconv.frontends.pytorch.aten.registry import Value, aten, decomposition, op, translation

_SOFTPLUS_IS_LINEAR = 20  # past this, softplus(x) rounds to x in float32


@translation(aten.softplus)
def softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    """The plain form is one node."""
    return op.Softplus(x) if beta == 1 and threshold >= _SOFTPLUS_IS_LINEAR else NotImplemented


@decomposition(aten.log_sigmoid)
def log_sigmoid(x: Tensor) -> Tensor:
    """log(sigmoid(x)) would underflow to -inf."""
    return -F.softplus(-x)


@decomposition(aten.log_sigmoid_forward)
def log_sigmoid_forward(x: Tensor) -> tuple[Tensor, Tensor]:
    """The second result is a buffer for the backward pass."""
    return log_sigmoid(x), torch.exp(-x.abs())


@decomposition(aten.elu)
def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    """`input_scale` applies to negative inputs only."""
    if input_scale == 1:
        return NotImplemented
    return torch.where(x > 0, x, alpha * torch.expm1(x * input_scale)) * scale


@decomposition(aten.relu)
def relu(x: Tensor) -> Tensor:
    """onnxruntime has no Relu for most integer types."""
    return NotImplemented if x.is_floating_point() else torch.where(x > 0, x, 0)


@decomposition(aten.uniform)
def uniform(x: Tensor, low: float = 0, high: float = 1, *, generator: Any = None) -> Tensor:
    """What `uniform_` writes."""
    return torch.rand_like(x) if (low, high) == (0, 1) else torch.rand_like(x) * (high - low) + low


@decomposition(aten.rrelu_with_noise_functional)
def rrelu(
    x: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> tuple[Tensor, Tensor]:
    """Outside training the slope is the mean. Only backward reads the second result."""
    if not training:
        return F.leaky_relu(x, (lower + upper) / 2), noise.clone()
    slopes = torch.where(x > 0, 1, uniform(x, lower, upper))
    return x * slopes, slopes


@decomposition(aten.softmax.int, aten.special_softmax)
def softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """`dtype` is the one to compute in, so the cast comes first."""
    return aten._softmax(x.to(dtype or x.dtype), dim, False)


@decomposition(aten.log_softmax.int, aten.special_log_softmax)
def log_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """`dtype` is the one to compute in, so the cast comes first."""
    return aten._log_softmax(x.to(dtype or x.dtype), dim, False)
