"""Operators that reshape, join, cut or copy tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from irconv.frontends.pytorch.aten.helpers import Size, along, always, is_fixed, same_shape
from irconv.frontends.pytorch.aten.registry import (
    Refusal,
    Value,
    aten,
    decomposition,
    op,
    translation,
)


@translation(aten.squeeze, aten.squeeze.dim, aten.squeeze.dims)
def squeeze(x: Value, dim: int | Sequence[int] | None = None) -> Value:
    """Only axes fixed at 1 go. The program was traced on the condition that free ones stay."""
    count = len(x.shape)
    listed = range(count) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = [axis for axis in listed if count and x.shape[axis] == 1]
    return op.Squeeze(x, axes) if axes else op.Identity(x)


@decomposition(aten.copy)
def copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """The source is broadcast to the tensor that it is written to."""
    if same_shape(x.shape, source.shape):
        return NotImplemented
    return aten.copy(x, source.expand(x.shape))


@decomposition(aten.cat)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """The parts may differ in dtype, and an empty vector joins tensors of any rank."""
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
    parts = [x for x in tensors if not same_shape(x.shape, [0])] or tensors[:1]
    if len(parts) == len(tensors) and all(x.dtype == dtype for x in parts):
        return NotImplemented if len(parts) > 1 else parts[0].clone()
    return torch.cat([x.to(dtype) for x in parts], dim)


@decomposition(aten.stack)
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """The parts may differ in dtype."""
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
    if all(x.dtype == dtype for x in tensors):
        return NotImplemented
    return torch.stack([x.to(dtype) for x in tensors], dim)


@decomposition(aten.pixel_unshuffle)
def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    """onnxscript's Reshape reads a size of 0 as "keep"."""
    if not always(x.numel() == 0):
        return NotImplemented
    *batch, channels, height, width = x.shape
    return x.new_zeros((*batch, channels * factor**2, height // factor, width // factor))


@decomposition(aten.diagonal, aten.diagonal_copy)
def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A strided slice. A masked sum would turn an infinity elsewhere into NaN."""
    x = x.movedim((dim1, dim2), (-2, -1))
    rows, columns = x.shape[-2:]
    down, right = max(-offset, 0), max(offset, 0)
    length = torch.sym_max(torch.sym_min(rows - down, columns - right), 0)
    places = torch.arange(length) * (columns + 1) + (down * columns + right)
    return x.flatten(-2).index_select(-1, places)


@decomposition(aten.diagonal_scatter)
def diagonal_scatter(
    x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    """A copy of `x` with that diagonal replaced."""
    if always(source.numel() == 0):
        return x.clone()
    moved = x.movedim((dim1, dim2), (-2, -1))
    rows, columns = rows_and_columns(moved)
    before, after = max(offset, 0), moved.shape[-1] - source.shape[-1] - max(offset, 0)
    by_column = aten.constant_pad_nd(source.to(x.dtype), [before, after]).unsqueeze(-2)
    written = torch.where(columns - rows == offset, by_column, moved)
    return written.movedim((-2, -1), (dim1, dim2)).contiguous()


def rows_and_columns(x: Tensor) -> tuple[Tensor, Tensor]:
    """The row and the column of each element of the last two axes."""
    return torch.arange(x.shape[-2]).unsqueeze(1), torch.arange(x.shape[-1])


@decomposition(aten.block_diag)
def block_diag(tensors: Sequence[Tensor]) -> Tensor:
    """Each block is padded to the full width."""
    blocks = [torch.atleast_2d(x) for x in tensors]
    width, before, rows = sum(x.shape[1] for x in blocks), 0, []
    for block in blocks:
        rows.append(aten.constant_pad_nd(block, [before, width - before - block.shape[1]]))
        before += block.shape[1]
    return torch.cat(rows)


@decomposition(aten.roll)
def roll(x: Tensor, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Tensor:
    """In the two forms that `raise-roll` recognises. A shift may exceed a free size."""
    if not dims:
        return roll(x.flatten(), shifts, [0]).reshape(x.shape)
    for shift, axis in zip(shifts, dims, strict=True):
        if not is_fixed(size := x.shape[axis], shift):
            x = x.index_select(axis, (torch.arange(size) - shift) % size)
        elif size and (cut := -shift % size):
            x = torch.cat([x.narrow(axis, cut, size - cut), x.narrow(axis, 0, cut)], axis)
    return x.clone()


@decomposition(aten.unfold, aten.unfold_copy)
def unfold(x: Tensor, dimension: int, size: Size, step: Size) -> Tensor:
    """Sliding windows, whose size and step may be free."""
    if x.ndim == 0:
        return x.reshape(1)[:size].clone()
    axis = dimension % x.ndim
    starts = torch.arange((x.shape[axis] - size) // step + 1) * step
    windows = select_along_axis(x, starts.unsqueeze(1) + torch.arange(size), axis)
    return windows.movedim(axis + 1, -1)


@torch.library.custom_op("irconv::select_along_axis", mutates_args=())
def select_along_axis(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """`index_select` with an index of any rank, whose axes take the place of `axis`."""
    return aten.index(x, [*[None] * (axis % x.ndim), index]).contiguous()


@select_along_axis.register_fake
def _(x: Tensor, index: Tensor, axis: int) -> Tensor:
    axis %= x.ndim
    return x.new_empty((*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))


@translation(torch.ops.irconv.select_along_axis)
def gather_node(x: Value, index: Value, axis: int) -> Value:
    """This is what ONNX calls Gather."""
    return op.Gather(x, index, axis=axis)


@decomposition(aten.as_strided, aten.as_strided_copy)
def as_strided(
    x: Tensor, size: Sequence[Size], stride: Sequence[Size], storage_offset: Size = None
) -> Tensor:
    """Strides count in memory, so the tensor's axes are first put in the order of its own."""
    order = x.dim_order()
    start = 0 if storage_offset is None else storage_offset - x.storage_offset()
    steps = list(zip(size, stride, strict=True))
    last = start + sum((length - 1) * step for length, step in steps)
    is_dense = torch._prims_common.is_contiguous_or_false(x.permute(order))
    is_outside = always(start < 0) or always(last >= x.numel())
    if not is_dense or (is_outside and not any(always(length == 0) for length in size)):
        raise Refusal("strides that may reach memory outside its input")
    places: Any = torch.scalar_tensor(start, dtype=torch.int64)
    for axis, (length, step) in enumerate(steps):
        places = places + along(torch.arange(length) * step, axis, len(steps))
    return select_along_axis(x.permute(order).flatten(), places, 0)


@translation(aten.view.dtype)
def view_as_dtype(x: Value, dtype: ir.DataType) -> Value:
    """Between integers of one width, a cast keeps the bits."""
    if x.dtype == dtype or (
        x.dtype.is_integer() and dtype.is_integer() and x.dtype.bitwidth == dtype.bitwidth
    ):
        return op.Cast(x, to=dtype)
    raise Refusal(f"the bits of {x.dtype.name.lower()} read as {dtype.name.lower()}")
