"""Functions that are about gradients, and that `torch.export` cannot trace."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from irconv.frontends.pytorch.aten.registry import along, expansion


@expansion(Tensor.data.__get__)  # type: ignore[attr-defined]
def data(x: Tensor) -> Tensor:
    """The tracer would lose sight of the result, and take it for a constant."""
    return x.detach()


@expansion(torch.fake_quantize_per_tensor_affine)
def fake_quantize(
    input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int
) -> Tensor:
    """The gradient goes straight through, wherever the number is not clipped."""
    if torch.is_tensor(scale):
        scale, zero_point = (x.detach().reshape(()) for x in (scale, zero_point))
    return _straight_through(input, scale, zero_point, quant_min, quant_max)


@expansion(torch.fake_quantize_per_channel_affine)
def fake_quantize_channels(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    """A zero point that is a float is rounded in another way."""
    if zero_point.is_floating_point():
        return NotImplemented
    scale, zero_point = (along(x.detach(), axis, input.ndim) for x in (scale, zero_point))
    return _straight_through(input, scale, zero_point, quant_min, quant_max)


def _straight_through(x: Tensor, scale: Any, zero_point: Any, low: int, high: int) -> Tensor:
    integers = torch.round(x.detach() * (1 / scale)) + zero_point
    clipped = integers.clamp(low, high)
    passing = torch.where(integers == clipped, x, 0)
    return ((clipped - zero_point) * scale).to(x.dtype) + (passing - passing.detach())
