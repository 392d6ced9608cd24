"""Operators that matter for training: dropout, fake quantisation, and irconv's markers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from irconv.frontends.pytorch.aten.helpers import along, same_shape
from irconv.frontends.pytorch.aten.registry import (
    Refusal,
    Value,
    aten,
    decomposition,
    expansion,
    op,
    translation,
)


@expansion(Tensor.data.__get__)  # type: ignore[attr-defined]
def data(x: Tensor) -> Tensor:
    """The tracer would lose sight of the result, and take it for a constant."""
    return x.detach()


@expansion(Tensor.data.__set__)  # type: ignore[attr-defined]
def set_data(x: Tensor, value: Tensor) -> None:
    """The tracer would not see this write."""
    if x.dtype != value.dtype or not same_shape(x.shape, value.shape):
        raise Refusal("a new shape or dtype for a tensor's data")
    x.detach().copy_(value.detach())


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


@torch.library.custom_op("irconv::idle_dropout", mutates_args=())
def _idle_dropout(x: Tensor, rate: float) -> Tensor:
    """Dropout in eval mode, as an operator that the exporter cannot see through and drop."""
    return x.clone()


@torch.library.custom_op("irconv::marked", mutates_args=())
def _marked(x: Tensor, behaviour: int) -> Tensor:
    return x.clone()


@torch.library.custom_op("irconv::by_mode", mutates_args=())
def _by_mode(in_training: Tensor, in_inference: Tensor, behaviour: int) -> Tensor:
    return in_inference.clone()


for _operator in (_idle_dropout, _marked, _by_mode):
    _operator.register_fake(lambda x, *_: torch.empty_like(x))

DROPOUT = torch.ops.irconv.idle_dropout.default
MARKED = torch.ops.irconv.marked.default  # an identity that carries the number of a behaviour
BY_MODE = torch.ops.irconv.by_mode.default  # chooses between the tensors of the two modes
IDLE = frozenset({MARKED, DROPOUT})  # in inference they return their first operand


@decomposition(aten.dropout, aten.dropout_)
def dropout(x: Tensor, p: float, train: bool) -> Any:
    """Keep the rate of an inactive dropout, so that the built model can be trained."""
    if train and p == 1:  # ONNX's rate has to be under 1
        return x * 0
    is_idle = not train and 0 < p < 1 and x.is_floating_point()
    return _idle_dropout(x, p) if is_idle else NotImplemented


@translation(DROPOUT)
def idle_dropout(x: Value, rate: float) -> Value:
    """Without its third input, ONNX's Dropout passes its input on."""
    return op.Dropout(x, op.Constant(value_float=rate))[0]


@translation(MARKED)
def marked(x: Value, behaviour: int) -> Value:
    return op.Identity(x)


@translation(BY_MODE)
def by_mode(in_training: Value, in_inference: Value, behaviour: int) -> Value:
    """A placeholder that keeps both operands alive, until `training.branches` makes it an If."""
    return op.Add(in_training, in_inference)
