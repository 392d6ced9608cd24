"""ONNX's quantisers as PyTorch operators, on plain integer tensors. See `quantised`."""

from __future__ import annotations

import torch
from torch import Tensor

from irconv.frontends.pytorch.aten.helpers import along
from irconv.frontends.pytorch.aten.registry import Value, op, translation


@torch.library.custom_op("irconv::quantize", mutates_args=())
def quantize(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """The nearest integers, in the dtype of `zero_point`."""
    limits = torch.iinfo(zero_point.dtype)
    return ((x / scale).round() + zero_point).clamp(limits.min, limits.max).to(zero_point.dtype)


@torch.library.custom_op("irconv::dequantize", mutates_args=())
def dequantize(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int) -> Tensor:
    """The real numbers. The scale and the zero point are scalars, or vectors along `axis`."""
    if scale.ndim:
        scale, zero_point = along(scale, axis, x.ndim), along(zero_point, axis, x.ndim)
    return (x.float() - zero_point) * scale


quantize.register_fake(lambda x, scale, zero_point: torch.empty_like(x, dtype=zero_point.dtype))
dequantize.register_fake(lambda x, *others: torch.empty_like(x, dtype=torch.float32))


@translation(torch.ops.irconv.quantize)
def _quantize(x: Value, scale: Value, zero_point: Value) -> Value:
    return op.QuantizeLinear(x, scale, zero_point)


@translation(torch.ops.irconv.dequantize)
def _dequantize(x: Value, scale: Value, zero_point: Value, axis: int) -> Value:
    return op.DequantizeLinear(x, scale, zero_point, axis=axis)
