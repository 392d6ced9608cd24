"""Functions whose own code reads a tensor's values, which `torch.export` cannot trace."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from irconv.frontends.pytorch.aten.helpers import floating, is_fixed, same_shape
from irconv.frontends.pytorch.aten.registry import expansion

_MOST_COMBINATIONS = 2**20


@expansion(torch.cov, Tensor.cov)
def covariance(
    input: Tensor, *, correction: int = 1, fweights: Any = None, aweights: Any = None
) -> Tensor:
    """Each row is a variable."""
    x = floating(torch.atleast_2d(input))
    weights = x.new_ones(x.shape[1])
    for given in (fweights, aweights):
        weights = weights if given is None else weights * given.to(x.dtype)
    total = weights.sum()
    lost = 1 if aweights is None else (weights * aweights).sum() / total
    centred = x - (x * weights).sum(1, keepdim=True) / total
    return (centred @ (centred * weights).T / (total - correction * lost).clamp(min=0)).squeeze()


@expansion(torch.corrcoef, Tensor.corrcoef)
def correlation(input: Tensor) -> Tensor:
    """The covariance, divided by both standard deviations."""
    c = covariance(input)
    if c.ndim == 0:
        return c / c
    deviations = c.diagonal().sqrt()
    return (c / deviations.unsqueeze(1) / deviations).clamp(-1, 1)


@expansion(torch.combinations)
def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    """The indices depend on the length alone."""
    count = input.shape[0]
    if r < 1 or not is_fixed(count) or math.comb(count + r, r) > _MOST_COMBINATIONS:
        return NotImplemented
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    rows = list(choose(range(count), r))
    return input[torch.tensor(rows, dtype=torch.int64).reshape(len(rows), r)]


@expansion(torch.narrow, Tensor.narrow)
def narrow(input: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    """The start may be a constant tensor."""
    known = _contents(start)
    return NotImplemented if known is None else input.narrow(dim, known, length)


@expansion(torch.tensor_split, Tensor.tensor_split)
def tensor_split(input: Tensor, *others: Any, **named: Any) -> Any:
    """The places may be a constant tensor."""
    if not others or (known := _contents(others[0])) is None:
        return NotImplemented
    return input.tensor_split(known, *others[1:], **named)


def _contents(x: Any) -> Any:
    """The numbers of a tensor that is a constant of the trace, or else None."""
    if not torch.is_tensor(x):
        return None
    real = x.constant if isinstance(x, FakeTensor) else x
    with _disable_current_modes():
        return real.tolist() if type(real) is Tensor else None


@expansion(F.gaussian_nll_loss)
def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Any,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """Without the check that no variance is negative, since an ONNX graph cannot raise."""
    var = var if torch.is_tensor(var) else torch.full_like(input, var)
    if same_shape(input.shape[:-1], var.shape) and input.ndim:
        var = var.unsqueeze(-1)
    var = torch.where(var < eps, var - var.detach() + eps, var)  # the bound keeps the gradient
    loss = (torch.log(var) + (input - target) ** 2 / var) / 2
    loss = loss + math.log(2 * math.pi) / 2 if full else loss
    return loss.mean() if reduction == "mean" else loss.sum() if reduction == "sum" else loss
