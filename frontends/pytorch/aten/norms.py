"""Normalisation layers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from irconv.frontends.pytorch.aten.helpers import along, always, constant
from irconv.frontends.pytorch.aten.lowering import stock_translation
from irconv.frontends.pytorch.aten.registry import Value, aten, decomposition, translation


def _affine(y: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    y = y if weight is None else y * along(weight, 1, y.ndim)
    return y if bias is None else y + along(bias, 1, y.ndim)


def _by_batch_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each channel's mean and biased variance."""
    axes = [0, *range(2, x.ndim)]
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = wide.mean(axes)
    centred = wide - along(mean, 1, x.ndim)
    variance = (centred * centred).mean(axes)
    y = centred * along(torch.rsqrt(variance + eps), 1, x.ndim)
    return _affine(y, weight, bias).to(x.dtype), mean, variance


@decomposition(aten._native_batch_norm_legit_functional)
def batch_norm_with_updates(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """onnxscript uses the running statistics even with `training`."""
    if not training:
        return NotImplemented
    y, mean, variance = _by_batch_statistics(x, weight, bias, eps)
    count = torch.scalar_tensor(x.numel() // x.shape[1])
    new_mean = running_mean + momentum * (mean - running_mean)
    new_variance = running_var + momentum * (variance * count / (count - 1) - running_var)
    return y, mean, torch.rsqrt(variance + eps), new_mean, new_variance


@decomposition(aten._native_batch_norm_legit_no_training)
def batch_norm(x: Tensor, *settings: Any) -> Any:
    """onnxruntime's BatchNormalization takes no empty tensor."""
    if always(x.numel() == 0):
        return x.clone(), x.new_zeros(0), x.new_zeros(0)
    return NotImplemented


@translation(aten._native_batch_norm_legit_no_training)
def batch_norm_node(x: Value, *settings: Value) -> Value:
    """Outside training, the saved statistics are empty."""
    y = stock_translation(aten._native_batch_norm_legit_no_training.default)(x, *settings)[0]
    return y, constant([], x.dtype), constant([], x.dtype)


@decomposition(aten.group_norm)
def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    """ONNX's operator takes no empty tensor."""
    return x.clone() if always(x.numel() == 0) else NotImplemented


@decomposition(aten.native_group_norm)
def native_group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes_groups_and_eps: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The result comes from the layer's own operator, so that it stays one node."""
    batch, channels, area, groups, eps = sizes_groups_and_eps
    grouped = x.reshape(batch, groups, channels // groups * area)
    variance, mean = torch.var_mean(grouped, 2, correction=0)
    return aten.group_norm(x, groups, weight, bias, eps), mean, torch.rsqrt(variance + eps)
