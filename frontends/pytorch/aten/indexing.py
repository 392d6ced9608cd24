"""Reading tensors by indices and masks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from irconv.frontends.pytorch.aten.helpers import Size, always
from irconv.frontends.pytorch.aten.lowering import stock_translation
from irconv.frontends.pytorch.aten.registry import Value, aten, decomposition, op, translation
from irconv.frontends.pytorch.aten.shapes import select_along_axis

_MASKS = ir.DataType.BOOL, ir.DataType.UINT8
_BAG_REDUCTIONS = "sum", "mean", "amax"


def integer_indices(indices: Sequence[Value]) -> list[Value]:
    """The indices as int64, with each mask replaced by one vector for each of its axes."""
    found: list[Value] = []
    for index in indices:
        if index is None or index.dtype == ir.DataType.INT64:
            found.append(index)
        elif index.dtype in _MASKS:
            places = op.NonZero(index)
            found += (_typed(op.Gather(places, axis), [None]) for axis in range(len(index.shape)))
        else:
            found.append(_typed(op.Cast(index, to=ir.DataType.INT64), index.shape))
    return found


def _typed(index: Value, shape: Any) -> Value:
    index.dtype, index.shape = ir.DataType.INT64, ir.Shape(shape)
    return index


@translation(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Value, indices: Sequence[Value]) -> Value:
    """onnxscript takes a mask only if it is the one index, and comes first."""
    if len(indices) == 1 and indices[0].dtype == ir.DataType.BOOL:
        return NotImplemented
    return stock_translation(aten.index.Tensor)(x, integer_indices(indices))


@translation(aten.masked_select)
def masked_select(x: Value, mask: Value) -> Value:
    """The tensor and the mask broadcast against each other."""
    x = op.Expand(x, op.Shape(mask))
    places = op.NonZero(op.Reshape(op.Expand(mask, op.Shape(x)), [-1]))
    return op.Gather(op.Reshape(x, [-1]), op.Reshape(places, [-1]))


@decomposition(aten.take)
def take(x: Tensor, index: Tensor) -> Tensor:
    """Indices into the flattened tensor."""
    return select_along_axis(x.flatten(), index, 0)


@decomposition(aten.gather)
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """An empty index may have any rank."""
    return x.new_zeros(index.shape) if always(index.numel() == 0) else NotImplemented


@translation(aten.nonzero)
def nonzero(x: Value) -> Value:
    """A scalar's place has no coordinates, but onnxruntime gives it one."""
    if len(x.shape):
        return NotImplemented
    return op.Slice(op.Transpose(op.NonZero(op.Reshape(x, [1]))), [0], [0], [1])


@translation(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Value, *, output_size: Value = None) -> Value:
    """`output_size` is only a hint, and onnxscript does not take it."""
    return stock_translation(aten.repeat_interleave.Tensor)(repeats)


@decomposition(aten.nonzero_static)
def nonzero_static(x: Tensor, *, size: Size, fill_value: int = -1) -> Tensor:
    """Each element that is not zero writes its place to the row of its rank among them."""
    if x.ndim == 0 or always(x.numel() == 0):
        return torch.full((size, x.ndim), fill_value, dtype=torch.int64)
    is_set = x.flatten() != 0
    rows = torch.where(is_set, is_set.cumsum(0) - 1, size).clamp(max=size)
    flat = torch.full((size + 1,), -1).scatter(0, rows, torch.arange(x.numel()))[:size]
    columns: list[Tensor] = []
    rest = flat
    for length in reversed(x.shape):
        columns.insert(0, torch.where(flat < 0, fill_value, rest % length))
        rest = rest // length
    return torch.stack(columns, 1)


@decomposition(
    aten.embedding_bag,
    aten.embedding_bag.padding_idx,
    aten._embedding_bag,
    aten._embedding_bag_forward_only,
)
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, ...]:
    """One scatter instead of a loop over the bags. Only backward reads the last three results."""
    indices, offsets = indices.flatten().long(), offsets.long()
    count = offsets.shape[0] - include_last_offset
    starts = offsets.new_zeros(indices.shape[0] + 1).scatter_add(
        0, offsets, torch.ones_like(offsets)
    )
    bags = starts.cumsum(0)[:-1] - 1
    if padding_idx is not None and padding_idx >= 0:
        bags = torch.where(indices == padding_idx, count, bags)  # a spare bag, which is cut off
    rows = weight.index_select(0, indices)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.flatten().unsqueeze(1)
    empty, places = rows.new_zeros(count + 1, rows.shape[1]), bags.unsqueeze(1).expand(rows.shape)
    reduced = empty.scatter_reduce(0, places, rows, _BAG_REDUCTIONS[mode], include_self=mode == 0)
    return reduced[:count].clone(), bags, offsets.new_zeros(count), offsets.new_zeros(count)
