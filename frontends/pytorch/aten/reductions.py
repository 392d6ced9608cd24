"""Sums, extremes, norms and other reductions."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from irconv.frontends.pytorch.aten.helpers import always, floating
from irconv.frontends.pytorch.aten.registry import aten, decomposition, prims

Axes = list[int] | None


def _axes(x: Tensor, dim: Axes) -> list[int]:
    """The axes that `dim` names. An empty or absent one stands for all."""
    return list(dim) if dim and x.ndim else list(range(x.ndim))


def accumulator(x: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    """The dtype that PyTorch sums or multiplies `x` in."""
    return dtype or (x.dtype if x.is_floating_point() else torch.int64)


@decomposition(aten.sum.dim_IntList, aten.sum)
def total(x: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """`dtype` is the one to add in, so the cast comes first."""
    wide = accumulator(x, dtype)
    if wide == torch.bool:
        return x.bool().sum(dim, keepdim) != 0
    return NotImplemented if wide == x.dtype else x.to(wide).sum(dim, keepdim)


@decomposition(aten.mean.dim)
def mean(x: Tensor, dim: Axes, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """`dtype` is the one to add in, and the mean of nothing is NaN."""
    axes = _axes(x, dim)
    if dtype not in (None, x.dtype):
        return x.to(dtype).mean(dim, keepdim)
    if x.ndim == 0:
        return x.clone()
    if any(always(x.shape[axis] == 0) for axis in axes):
        return x.sum(axes, keepdim) * math.nan
    return NotImplemented if dim else x.mean(axes, keepdim)


@decomposition(aten.prod.dim_int)
def product(x: Tensor, dim: int, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """Integers are multiplied as int64."""
    wide = accumulator(x, dtype)
    if x.ndim == 0:
        return x.to(wide, copy=True)
    return NotImplemented if wide == x.dtype else x.to(wide).prod(dim, keepdim)


@decomposition(aten.prod)
def product_of_all(x: Tensor, *, dtype: Any = None) -> Tensor:
    """Booleans are multiplied as int64."""
    wide = accumulator(x, dtype)
    return NotImplemented if wide == x.dtype else x.to(wide).prod()


def _extreme(reduce: Any, x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    """onnxscript needs a list of axes that is not empty."""
    if x.ndim == 0:
        return x.clone()
    return NotImplemented if dim else reduce(x, _axes(x, dim), keepdim)


def _place_of_extreme(reduce: Any, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """onnxscript ignores `keepdim` where no axis is named."""
    return reduce(x).reshape([1] * x.ndim) if dim is None and keepdim else NotImplemented


decomposition(aten.amax)(functools.partial(_extreme, torch.amax))
decomposition(aten.amin)(functools.partial(_extreme, torch.amin))
decomposition(aten.argmax)(functools.partial(_place_of_extreme, torch.argmax))
decomposition(aten.argmin)(functools.partial(_place_of_extreme, torch.argmin))


def _any_or_all(is_all: bool, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """The cases that onnxscript lacks: no elements, no axes, and a result in uint8."""
    dtype = torch.uint8 if x.dtype == torch.uint8 else torch.bool
    if x.ndim == 0 or dim in ([], ()):
        return (x != 0).to(dtype)
    if dtype == torch.bool and always(x.numel() > 0):
        return NotImplemented
    if is_all:
        return ((~x.bool()).sum(dim, keepdim) == 0).to(dtype)
    return (x.bool().sum(dim, keepdim) > 0).to(dtype)


decomposition(aten.any, aten.any.dim, aten.any.dims)(functools.partial(_any_or_all, False))
decomposition(aten.all, aten.all.dim, aten.all.dims)(functools.partial(_any_or_all, True))


@decomposition(aten.logsumexp)
def logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    """ONNX's operator takes floats only."""
    return NotImplemented if x.is_floating_point() else floating(x).logsumexp(dim, keepdim)


@decomposition(prims.var)
def variance(x: Tensor, dims: Axes, correction: float | None = 1, **_: Any) -> Tensor:
    """Too few elements for the correction give NaN or infinity, and never a negative number."""
    count, correction = math.prod(x.shape[axis] for axis in _axes(x, dims)), correction or 0
    if dims and not always(count == 0) and (correction <= 1 or always(count > correction)):
        return NotImplemented
    centred = x - x.mean(dims, keepdim=True)
    return (centred * centred).sum(dims) / torch.scalar_tensor(count - correction).clamp(min=0)


@decomposition(aten.linalg_vector_norm)
def vector_norm(
    x: Tensor, ord: float = 2, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """onnxscript ignores `keepdim` where all axes are reduced."""
    if x.ndim == 0:
        return (x != 0 if ord == 0 else x.abs()).to(dtype or x.dtype)
    if dim:
        return NotImplemented
    return torch.linalg.vector_norm(x, ord, _axes(x, dim), keepdim, dtype=dtype)


@decomposition(aten.histc)
def histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Equal limits stand for those of the data."""
    x = x.flatten()
    low, high = (torch.scalar_tensor(limit, dtype=x.dtype) for limit in (min, max))
    if min == max and not always(x.numel() == 0):
        low, high = x.amin(), x.amax()
        low, high = torch.where(low == high, low - 1, low), torch.where(low == high, high + 1, high)
    is_inside = (x >= low) & (x <= high)
    places = torch.where(is_inside, (x - low) * bins / (high - low), 0).long().clamp(max=bins - 1)
    return x.new_zeros(bins).scatter_add(0, places, is_inside.to(x.dtype))
