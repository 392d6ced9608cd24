"""Cumulative operators. ONNX has only the sum, so the others take log2(length) doubling steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from irconv.frontends.pytorch.aten.helpers import along, positions
from irconv.frontends.pytorch.aten.reductions import accumulator
from irconv.frontends.pytorch.aten.registry import aten, decomposition

Tensors = tuple[Tensor, ...]
Combine = Callable[[Tensors, Tensors], Tensors]


def _scan(combine: Combine, items: Tensors, dim: int) -> Tensors:
    """A Hillis-Steele scan: each element is combined with the one 1, 2, 4, ... places before it."""
    rank, length = items[0].ndim, items[0].shape[dim]

    def step(distance: Any, *current: Tensor) -> Tensors:
        sources = torch.arange(current[0].shape[dim]) - distance
        earlier = tuple(x.index_select(dim, sources.clamp(min=0)) for x in current)
        has_source = along(sources >= 0, dim, rank)
        pairs = zip(combine(earlier, current), current, strict=True)
        return distance * 2, *(torch.where(has_source, new, old).contiguous() for new, old in pairs)

    items = tuple(x.clone(memory_format=torch.contiguous_format) for x in items)
    if isinstance(length, int):
        for power in range(max(length - 1, 0).bit_length()):
            items = step(2**power, *items)[1:]
        return items

    def goes_on(distance: Tensor, first: Tensor, *others: Tensor) -> Tensor:
        return distance < first.shape[dim]

    start = torch.ones((), dtype=torch.int64)
    return tuple(torch.ops.higher_order.while_loop(goes_on, step, (start, *items), ())[1:])


@decomposition(aten.cumsum)
def cumsum(x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    """Integers and booleans are summed as int64."""
    wide = accumulator(x, dtype)
    return NotImplemented if wide == x.dtype else x.to(wide).cumsum(dim, dtype=dtype)


@decomposition(aten.cumprod)
def cumprod(x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    """exp(cumsum(log(x))) would fail on zeros and negative numbers."""
    x = x.to(accumulator(x, dtype), copy=True)
    if x.ndim == 0:
        return x
    y = _scan(lambda a, b: (a[0] * b[0],), (x,), dim)[0]
    if not x.is_floating_point():
        return y
    # A stretch after a zero could overflow by itself, and turn the product into NaN.
    has_zero = (x == 0).int().cumsum(dim) > 0
    zero_or_nan = (torch.where(has_zero, x, y) * 0).cumsum(dim)
    return torch.where(has_zero & y.isnan(), zero_or_nan, y)


@decomposition(aten.logcumsumexp, aten._logcumsumexp)
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """Relative to the maximum of the whole axis, the early terms would underflow."""
    if x.ndim == 0:
        return x.clone()
    return _scan(lambda a, b: (torch.logaddexp(a[0], b[0]),), (x,), dim)[0]


def _running_extreme(at_least_as_good: Callable[[Tensor, Tensor], Tensor]) -> Any:
    def choose(earlier: Tensors, later: Tensors) -> Tensors:
        # The last of equal elements wins, and NaN beats every number.
        is_later = at_least_as_good(later[0], earlier[0]) | later[0].isnan()
        return tuple(torch.where(is_later, b, a) for a, b in zip(earlier, later, strict=True))

    def running(x: Tensor, dim: int) -> Tensors:
        if x.ndim == 0:
            return x.clone(), torch.zeros((), dtype=torch.int64)
        return _scan(choose, (x, positions(x, dim).expand(x.shape)), dim)

    return running


decomposition(aten.cummax)(_running_extreme(torch.ge))
decomposition(aten.cummin)(_running_extreme(torch.le))
