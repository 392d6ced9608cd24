"""Writing to tensors by indices and masks."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from irconv.frontends.pytorch.aten.helpers import along, always, same_shape
from irconv.frontends.pytorch.aten.indexing import integer_indices
from irconv.frontends.pytorch.aten.lowering import stock_translation
from irconv.frontends.pytorch.aten.registry import Value, aten, decomposition, op, translation

_NODE_REDUCTIONS = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}


def _irregular_scatter(scatter: Any, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """The cases that ScatterElements lacks: scalars, and a source that is larger than the index."""
    if always(index.numel() == 0):
        return x.clone()
    if 0 in (x.ndim, index.ndim, source.ndim):
        vectors = [torch.atleast_1d(item) for item in (x, index, source)]
        return scatter(vectors[0], dim, *vectors[1:]).reshape(x.shape)
    if same_shape(index.shape, source.shape):
        return NotImplemented
    for axis, length in enumerate(index.shape):
        source = source.index_select(axis, torch.arange(length))
    return scatter(x, dim, index, source)


decomposition(aten.scatter.src)(functools.partial(_irregular_scatter, torch.scatter))
decomposition(aten.scatter_add)(functools.partial(_irregular_scatter, torch.scatter_add))


@decomposition(aten.scatter.value, aten.scatter.value_reduce, aten.scatter.reduce)
def scatter_any(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: Any = None) -> Tensor:
    """The forms with a number as the source, or with the older names for reductions."""
    source = source if torch.is_tensor(source) else x.new_full(index.shape, source)
    if reduce is None:
        return x.scatter(dim, index, source)
    return x.scatter_reduce(dim, index, source, "sum" if reduce == "add" else "prod")


@decomposition(aten.scatter_reduce.two)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """ONNX has no mean, and always includes the tensor's own elements."""

    def again(*operands: Any) -> Tensor:
        return aten.scatter_reduce(*operands, reduce, include_self=include_self)

    if (irregular := _irregular_scatter(again, x, dim, index, source)) is not NotImplemented:
        return irregular
    if include_self and reduce != "mean":
        return NotImplemented
    if not include_self:
        x = x.scatter(dim, index, torch.full_like(source, _neutral(reduce, x.dtype)))
    if reduce != "mean":
        return x.scatter_reduce(dim, index, source, reduce)
    counts = torch.full_like(x, include_self).scatter_add(dim, index, torch.ones_like(source))
    total, counts = x.scatter_add(dim, index, source), counts.clamp(min=1)
    return total / counts if x.is_floating_point() else total // counts


def _neutral(reduce: str, dtype: torch.dtype) -> Any:
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if dtype == torch.bool:
        return reduce == "amin"
    if dtype.is_floating_point:
        return math.inf if reduce == "amin" else -math.inf
    return torch.iinfo(dtype).max if reduce == "amin" else torch.iinfo(dtype).min


@translation(aten.scatter_reduce.two)
def scatter_node(x: Value, dim: int, index: Value, source: Value, reduce: str, **_: Any) -> Value:
    """What the decomposition leaves is one node."""
    return op.ScatterElements(x, index, source, axis=dim, reduction=_NODE_REDUCTIONS[reduce])


@decomposition(aten.index_reduce)
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`scatter_reduce` with one index for each slice."""
    source = torch.atleast_1d(source)
    places = along(index.long().flatten(), dim, source.ndim).expand(source.shape)
    return x.scatter_reduce(dim, places, source, reduce, include_self=include_self)


@decomposition(aten.put)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """Indices into the flattened tensor."""
    if always(index.numel() == 0):
        return x.clone()
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).reshape(x.shape)


@decomposition(aten.index_put, aten._unsafe_index_put)
def index_put(x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Any:
    """`x[mask] = number` is a selection, with no size that depends on the data."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dtype != torch.bool or not always(values.numel() == 1):
        return NotImplemented
    axis, mask = given[0]
    number = values.reshape(()).to(x.dtype)
    mask = along(mask, axis + mask.ndim - 1, x.ndim) if mask.ndim else mask
    return torch.where(mask, x + number if accumulate else number, x)


@translation(aten.index_put, aten._unsafe_index_put)
def index_put_node(x: Value, indices: Sequence[Value], values: Value, *accumulate: bool) -> Value:
    """onnxscript takes masks in few arrangements, and integer indices in all."""
    translate = stock_translation(aten.index_put.default)
    return translate(x, integer_indices(indices), values, *accumulate)


@decomposition(aten.masked_scatter)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Each masked element reads the source at its rank among them."""
    x, mask = torch.broadcast_tensors(x, mask)
    ranks = torch.where(mask.flatten(), mask.flatten().cumsum(0), 0)
    padded = aten.constant_pad_nd(source.flatten(), [1, 0])  # the source may be empty
    return torch.where(mask, padded.index_select(0, ranks).reshape(x.shape), x)
