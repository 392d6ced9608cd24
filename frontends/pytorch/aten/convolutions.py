"""Convolutions, linear layers and padding."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from irconv.frontends.pytorch.aten.helpers import Size, along, always, is_fixed, per_axis
from irconv.frontends.pytorch.aten.registry import Value, aten, decomposition, op, translation


@decomposition(aten.convolution)
def long_output_padding(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """With dilation, `output_padding` may reach the stride. In ONNX it must stay below."""
    stride, padding, dilation, transposed, output_padding, groups = settings
    count = weight.ndim - 2
    steps, crops, extras = (per_axis(item, count) for item in (stride, padding, output_padding))
    if not transposed or all(extra < step for extra, step in zip(extras, steps, strict=True)):
        return NotImplemented
    whole = aten.convolution(
        x, weight, None, stride, [0] * count, dilation, True, [0] * count, groups
    )
    amounts = [n for crop, extra in zip(crops, extras, strict=True) for n in (extra - crop, -crop)]
    y = aten.constant_pad_nd(whole, amounts[::-1])
    return y if bias is None else y + along(bias, 0, count + 1)


@translation(aten.convolution)
def convolution(
    x: Value,
    weight: Value,
    bias: Value,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    """An absent bias stays absent."""
    kernel = list(weight.shape[2:])
    count, is_batched = len(kernel), len(x.shape) == len(weight.shape)
    settings: dict[str, Any] = {
        "strides": per_axis(stride, count),
        "pads": per_axis(padding, count) * 2,
        "dilations": per_axis(dilation, count),
        "group": groups,
        "kernel_shape": kernel if is_fixed(*kernel) else None,
    }
    x = x if is_batched else op.Unsqueeze(x, [0])
    if transposed:
        extra = per_axis(output_padding, count)
        y = op.ConvTranspose(x, weight, bias, output_padding=extra, **settings)
    else:
        y = op.Conv(x, weight, bias, **settings)
    return y if is_batched else op.Squeeze(y, [0])


@translation(aten.conv1d, aten.conv2d, aten.conv3d)
def plain_convolution(
    x: Value,
    weight: Value,
    bias: Value = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Value:
    """An absent bias stays absent."""
    return convolution(x, weight, bias, stride, padding, dilation, False, (0,), groups)


@decomposition(aten.linear)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """onnxscript takes no bias beside a weight that is a vector."""
    return x @ weight + bias if weight.ndim == 1 and bias is not None else NotImplemented


@decomposition(aten.im2col)
def im2col(x: Tensor, *window: Sequence[int]) -> Tensor:
    """onnxscript takes batches only, and no empty ones."""
    if x.ndim == 4 and always(x.shape[0] == 0):
        return aten.im2col(x.new_zeros((1, *x.shape[1:])), *window)[:0].clone()
    return aten.im2col(x.unsqueeze(0), *window).squeeze(0) if x.ndim == 3 else NotImplemented


@decomposition(aten.col2im)
def col2im(x: Tensor, *window: Sequence[int]) -> Tensor:
    """onnxscript takes batches only."""
    return aten.col2im(x.unsqueeze(0), *window).squeeze(0) if x.ndim == 2 else NotImplemented


@decomposition(aten.pad)
def pad(x: Tensor, pad: Sequence[Size], mode: str = "constant", value: Any = None) -> Tensor:
    """PyTorch pads first and crops afterwards, while onnxruntime crops first."""
    if mode == "constant" or not any(always(amount < 0) for amount in pad):
        return NotImplemented
    added = [0 if always(amount < 0) else amount for amount in pad]
    cropped = [amount if always(amount < 0) else 0 for amount in pad]
    if mode == "circular":  # the exception: this one wraps what is left
        return F.pad(_crop(x, cropped), added, mode)
    return _crop(F.pad(x, added, mode), cropped)


def _crop(x: Tensor, amounts: Sequence[Size]) -> Tensor:
    for axis, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        x = aten.slice(x, -axis, -before, after if always(after < 0) else None)
    return x.clone(memory_format=torch.contiguous_format)


decomposition(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)(
    functools.partial(pad, mode="reflect")
)
decomposition(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)(
    functools.partial(pad, mode="replicate")
)
