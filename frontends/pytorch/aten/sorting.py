"""Sorting, order statistics and searches in sorted data."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from irconv.frontends.pytorch.aten.helpers import Size, always, positions, promoted
from irconv.frontends.pytorch.aten.registry import Value, aten, decomposition, op, translation

Found = tuple[Tensor, Tensor]  # values, and their indices


def _of_scalar(x: Tensor) -> Found:
    return x.clone(), torch.zeros((), dtype=torch.int64)


def _picked(found: Found, place: Tensor, dim: int, keepdim: bool) -> Found:
    values, indices = (x.gather(dim, place) for x in found)
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


@decomposition(aten.sort.stable)
def stable_sort(x: Tensor, *, stable: Any, dim: int = -1, descending: bool = False) -> Any:
    """ONNX's TopK keeps equal elements in their order."""
    return aten.sort.default(x, dim, descending)


@decomposition(aten.sort)
def sort(x: Tensor, dim: int = -1, descending: bool = False) -> Any:
    """ONNX's TopK takes no booleans."""
    if x.dtype != torch.bool:
        return NotImplemented
    values, indices = x.int().sort(dim, descending)
    return values.bool(), indices


@decomposition(aten.topk)
def topk(x: Tensor, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """ONNX's TopK takes no scalar."""
    return NotImplemented if x.ndim else _of_scalar(x)


@decomposition(aten.kthvalue)
def kthvalue(x: Tensor, k: Size, dim: int = -1, keepdim: bool = False) -> Found:
    """The last of the k smallest."""
    if x.ndim == 0:
        return _of_scalar(x)
    values, indices = (y.select(dim, -1) for y in x.topk(k, dim, largest=False))
    return (values.unsqueeze(dim), indices.unsqueeze(dim)) if keepdim else (values, indices)


@decomposition(aten.nanmedian.dim)
def nanmedian(x: Tensor, dim: int, keepdim: bool = False) -> Found:
    """The lower of the two middle elements, among those that are not NaN."""
    if x.ndim == 0:
        return _of_scalar(x)
    order = (torch.where(x.isnan(), math.inf, x) if x.is_floating_point() else x).sort(dim).indices
    middle = ((~x.isnan()).sum(dim, keepdim=True) - 1).clamp(min=0) // 2
    return _picked((x.gather(dim, order), order), middle, dim, keepdim)


@decomposition(aten.median.dim)
def median(x: Tensor, dim: int, keepdim: bool = False) -> Found:
    """The lower of the two middle elements, or the first NaN."""
    if x.ndim == 0:
        return _of_scalar(x)
    values, indices = kthvalue(x, (x.shape[dim] + 1) // 2, dim, keepdim)
    if not x.is_floating_point():
        return values, indices
    has_nan, first = x.isnan().int().max(dim, keepdim)
    return torch.where(has_nan > 0, math.nan, values), torch.where(has_nan > 0, first, indices)


@decomposition(aten.median)
def median_of_all(x: Tensor) -> Tensor:
    """The median of nothing is NaN."""
    return x.new_full((), math.nan) if always(x.numel() == 0) else median(x.flatten(), 0)[0]


@decomposition(aten.nanmedian)
def nanmedian_of_all(x: Tensor) -> Tensor:
    """The median of nothing is NaN."""
    return x.new_full((), math.nan) if always(x.numel() == 0) else nanmedian(x.flatten(), 0)[0]


@decomposition(aten.mode)
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> Found:
    """The smallest of the most frequent values, and its last place."""
    if x.ndim == 0:
        return _of_scalar(x)
    values, indices = x.sort(dim)
    places = positions(x, dim)
    run_starts = torch.where(values != values.roll(1, dim), places, 0).cummax(dim).values
    return _picked((values, indices), (places - run_starts).argmax(dim, True), dim, keepdim)


@decomposition(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    boundaries: Tensor,
    x: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """How many boundaries come before each value. NaN comes after all."""
    boundaries, x = promoted(boundaries if sorter is None else boundaries.gather(-1, sorter), x)
    is_after = torch.gt if right or side == "right" else torch.ge
    length, is_shared = boundaries.shape[-1], boundaries.ndim == 1
    if isinstance(length, int):  # PyTorch's own bisection, so unsorted boundaries agree too
        count = torch.zeros(x.shape, dtype=torch.int64)
        end = count + length
        for _ in range(length.bit_length()):
            middle = torch.div(count + end, 2, rounding_mode="trunc")
            place = middle.clamp(max=length - 1)
            found = boundaries.take(place) if is_shared else boundaries.gather(-1, place)
            stays = is_after(found, x) | (count == end)
            count, end = torch.where(stays, count, middle + 1), torch.where(stays, middle, end)
    else:
        rows = boundaries if is_shared else boundaries.unsqueeze(-2)
        count = (~is_after(rows, x.unsqueeze(-1))).sum(-1)
    return count.int() if out_int32 else count


@decomposition(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(x: Any, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Any:
    """`searchsorted` with its operands the other way round."""
    return searchsorted(boundaries, x, out_int32=out_int32, right=right)


@decomposition(aten.unique_dim)
def unique_slices(x: Tensor, dim: int, *flags: bool) -> Any:
    """PyTorch infers a wrong shape for the axis -1."""
    return aten.unique_dim(x, dim % x.ndim, *flags) if dim < 0 else NotImplemented


@decomposition(aten.unique_consecutive)
def unique_runs(x: Tensor, inverse: bool = False, counts: bool = False, dim: Any = None) -> Any:
    """PyTorch infers a wrong shape for the axis -1."""
    if dim is None or dim >= 0:
        return NotImplemented
    return aten.unique_consecutive(x, inverse, counts, dim % x.ndim)


@translation(aten.unique_consecutive)
def unique_consecutive(
    x: Value, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Value:
    """The first element or slice of each run of equal ones."""
    rank = 1 if dim is None else len(x.shape)
    items, axis = (op.Reshape(x, [-1]), 0) if dim is None else (x, dim % rank)
    length = op.Shape(items, start=axis, end=axis + 1)
    places = op.Range(0, op.Squeeze(length), 1)
    before = op.Gather(items, op.Max(op.Sub(places, 1), op.Constant(value_int=0)), axis=axis)
    changes = op.Cast(op.Not(op.Equal(items, before)), to=ir.DataType.INT64)
    if rank > 1:
        changes = op.ReduceSum(changes, [i for i in range(rank) if i != axis], keepdims=0)
    is_first = op.Or(op.Greater(changes, 0), op.Equal(places, 0))
    starts = op.Reshape(op.NonZero(is_first), [-1])
    inverse = op.Sub(op.CumSum(op.Cast(is_first, to=ir.DataType.INT64), 0), 1)
    if dim is None:
        inverse = op.Reshape(inverse, op.Shape(x), allowzero=1)
    ends = op.Slice(op.Concat(starts, length, axis=0), [1], op.Add(length, 1))
    return op.Gather(items, starts, axis=axis), inverse, op.Sub(ends, starts)
