"""Sums, extremes, norms and other reductions."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from irconv.frontends.pytorch.aten.registry import (
    always,
    aten,
    decomposition,
    floating,
    prims,
)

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


def _extreme(reduce: Any) -> Any:
    def extreme(x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
        if x.ndim == 0:
            return x.clone()
        return NotImplemented if dim else reduce(x, _axes(x, dim), keepdim)

    return extreme


def _place_of_extreme(reduce: Any) -> Any:
    def place(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        if dim is None and keepdim:
            return reduce(x).reshape([1] * x.ndim)
        return NotImplemented

    return place


decomposition(aten.amax)(_extreme(torch.amax))
decomposition(aten.amin)(_extreme(torch.amin))
decomposition(aten.argmax)(_place_of_extreme(torch.argmax))
decomposition(aten.argmin)(_place_of_extreme(torch.argmin))


@decomposition(aten.any, aten.any.dim, aten.any.dims)
def any_true(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """The cases that onnxscript lacks: no elements, no axes, and a result in uint8."""
    return _count_true(x, dim, keepdim, negated=False)


@decomposition(aten.all, aten.all.dim, aten.all.dims)
def all_true(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """The cases that onnxscript lacks: no elements, no axes, and a result in uint8."""
    return _count_true(x, dim, keepdim, negated=True)


def _count_true(x: Tensor, dim: Any, keepdim: bool, negated: bool) -> Tensor:
    dtype = torch.uint8 if x.dtype == torch.uint8 else torch.bool
    if x.ndim == 0 or dim in ([], ()):
        return (x != 0).to(dtype)
    if dtype == torch.bool and always(x.numel() > 0):
        return NotImplemented
    if negated:
        return ((~x.bool()).sum(dim, keepdim) == 0).to(dtype)
    return (x.bool().sum(dim, keepdim) > 0).to(dtype)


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
