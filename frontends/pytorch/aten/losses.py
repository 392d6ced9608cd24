"""Loss functions."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from irconv.frontends.pytorch.aten.helpers import along
from irconv.frontends.pytorch.aten.registry import aten, decomposition

_NONE, _MEAN, _SUM = range(3)


def _reduced(loss: Tensor, reduction: int) -> Tensor:
    return loss if reduction == _NONE else loss.mean() if reduction == _MEAN else loss.sum()


def _class_axis(x: Tensor) -> int:
    return 0 if x.ndim == 1 else 1


def _weighted(x: Tensor, weight: Tensor | None) -> Tensor:
    return x if weight is None else x * along(weight, _class_axis(x), x.ndim)


@decomposition(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss_forward(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    """An ignored target adds nothing, even where its score is infinite."""
    axis, is_counted = _class_axis(x), target != ignore_index
    classes = torch.where(is_counted, target.long(), 0)
    picked = _weighted(x, weight).gather(axis, classes.unsqueeze(axis)).squeeze(axis)
    loss = torch.where(is_counted, -picked, 0)
    shares = is_counted.to(x.dtype)
    total_weight = (shares if weight is None else shares * weight.take(classes)).sum()
    if reduction == _NONE:
        return loss, total_weight
    return (loss.sum() / total_weight if reduction == _MEAN else loss.sum()), total_weight


@decomposition(aten.nll_loss, aten.nll_loss2d, aten.nll_loss_nd)
def nll_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
) -> Tensor:
    """For scores of any rank."""
    target = target.reshape(()) if x.ndim == 1 else target
    return nll_loss_forward(x, target, weight, reduction, ignore_index)[0]


@decomposition(aten.cross_entropy_loss)
def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """onnxscript ignores `label_smoothing`, and takes no probabilities as targets."""
    axis = _class_axis(x)
    logs, classes = x.log_softmax(axis), x.shape[axis]
    if target.is_floating_point():
        if label_smoothing:
            target = target * (1 - label_smoothing) + label_smoothing / classes
        return _reduced(-_weighted(logs * target, weight).sum(axis), reduction)
    target = target.reshape(()) if x.ndim == 1 else target
    loss, total_weight = nll_loss_forward(logs, target, weight, reduction, ignore_index)
    if not label_smoothing:
        return loss
    uniform = torch.where(target != ignore_index, -_weighted(logs, weight).sum(axis), 0)
    if reduction != _NONE:
        uniform = uniform.sum() / total_weight if reduction == _MEAN else uniform.sum()
    return loss * (1 - label_smoothing) + uniform * (label_smoothing / classes)


@decomposition(aten.binary_cross_entropy)
def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    """A saturated probability gets no gradient, where the logarithms would give it NaN."""
    x = torch.where(x == 0, 0, torch.where(x == 1, 1, x))
    loss = (target - 1) * torch.log1p(-x).clamp(min=-100) - target * torch.log(x).clamp(min=-100)
    return _reduced(loss if weight is None else loss * weight, reduction)


@decomposition(aten.soft_margin_loss)
def soft_margin_loss(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    """log(1 + exp(-x * target))."""
    return _reduced(F.softplus(-x * target), reduction)
