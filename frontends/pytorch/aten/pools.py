"""Pooling and unpooling."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from irconv.frontends.pytorch.aten.helpers import Size, along, always, is_fixed, per_axis
from irconv.frontends.pytorch.aten.registry import aten, decomposition, expansion
from irconv.frontends.pytorch.aten.shapes import select_along_axis

_AVERAGES = {1: F.avg_pool1d, 2: F.avg_pool2d, 3: F.avg_pool3d}
_MAXIMA = {2: aten.max_pool2d_with_indices, 3: aten.max_pool3d_with_indices}


def _even_kernel(x: Tensor, sizes: Sequence[Size]) -> list[int] | None:
    """The window of an adaptive pool, if all windows are alike and do not overlap."""
    pairs = list(zip(x.shape[-len(sizes) :], sizes, strict=True))
    if all(is_fixed(old, new) and new and old % new == 0 for old, new in pairs):
        return [old // new for old, new in pairs]
    return None


def _windows(before: Size, after: Size) -> tuple[Tensor, Tensor, Tensor]:
    """The places in each window of an adaptive pool, which of them lie within it, and how many.

    A short window repeats its last place, so that all have one length.
    """
    steps = torch.arange(after).unsqueeze(1)
    starts = torch.div(steps * before, after, rounding_mode="trunc")
    ends = torch.div((steps + 1) * before + (after - 1), after, rounding_mode="trunc")
    longest = (before + (after - 1)) // after + 1
    places = starts + torch.arange(longest)
    return torch.minimum(places, ends - 1), places < ends, ends - starts


@decomposition(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_average(x: Tensor, sizes: Sequence[Size]) -> Tensor:
    """One axis at a time, with windows that are computed from the size at run time."""
    if kernel := _even_kernel(x, sizes):
        return _AVERAGES[len(sizes)](x, kernel)
    for axis, after in enumerate(sizes, x.ndim - len(sizes)):
        if always(after == 1):
            x = x.mean(axis, keepdim=True)
        elif not always(after == x.shape[axis]):
            places, is_inside, counts = _windows(x.shape[axis], after)
            windows = select_along_axis(x, places, axis)
            total = torch.where(along(is_inside, axis, x.ndim), windows, 0).sum(axis + 1)
            x = total / along(counts.squeeze(1), axis, x.ndim)
    return x.clone(memory_format=torch.contiguous_format)


@decomposition(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def adaptive_maximum(x: Tensor, sizes: Sequence[Size]) -> tuple[Tensor, Tensor]:
    """The last axis goes first, so that of equal elements the first in memory is reported."""
    is_global = all(always(size == 1) for size in sizes)
    if not is_global and (kernel := _even_kernel(x, sizes)):
        return _MAXIMA[len(sizes)](x, kernel)
    first, area = x.ndim - len(sizes), x.shape[-len(sizes) :]
    if is_global:
        maxima = x.amax(list(range(-len(sizes), 0)), keepdim=True)
        return maxima, x.flatten(first).argmax(-1).reshape(maxima.shape)
    indices = torch.arange(math.prod(area)).reshape(area).expand(x.shape)
    for axis, after in reversed(list(enumerate(sizes, first))):
        if not always(after == x.shape[axis]):
            places = _windows(x.shape[axis], after)[0]
            windows, origins = (select_along_axis(y, places, axis) for y in (x, indices))
            best = windows.argmax(axis + 1, keepdim=True)
            x, indices = windows.amax(axis + 1), origins.gather(axis + 1, best).squeeze(axis + 1)
    return x.clone(), indices.contiguous()


def _average_pool(
    count: int,
    x: Tensor,
    kernel_size: Sequence[Size],
    stride: Sequence[Size] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """onnxscript ignores `divisor_override`, and needs a number for each axis."""
    kernel, pads = per_axis(kernel_size, count), per_axis(padding, count)
    strides = per_axis(stride or kernel_size, count)
    if _is_global(x, kernel, pads) and not divisor_override:
        return x.mean(list(range(-count, 0)), keepdim=True)
    if divisor_override:
        extra = [step - 1 if ceil_mode else 0 for step in strides]
        amounts = [n for pad, more in zip(pads, extra, strict=True) for n in (pad + more, pad)]
        sums = _AVERAGES[count](F.pad(x, amounts[::-1]), kernel, strides) * math.prod(kernel)
        for axis, step, pad in zip(range(-count, 0), strides, pads, strict=True):
            if ceil_mode:  # no window starts in the padding at the end
                sums = aten.slice(sums, axis, 0, (x.shape[axis] + pad + step - 1) // step)
        return sums / divisor_override
    if len(kernel_size) == count and len(stride) in (0, count):
        return NotImplemented
    return _AVERAGES[count](x, kernel, strides, pads, ceil_mode, count_include_pad)


def _is_global(x: Tensor, kernel: Sequence[Size], pads: Sequence[int]) -> bool:
    """Whether a window of free size covers the input, as in `avg_pool2d(x, x.shape[2:])`."""
    covers = all(always(a == b) for a, b in zip(x.shape[-len(kernel) :], kernel, strict=True))
    return covers and not is_fixed(*kernel) and not any(pads)


decomposition(aten.avg_pool1d)(functools.partial(_average_pool, 1))
decomposition(aten.avg_pool2d)(functools.partial(_average_pool, 2))
decomposition(aten.avg_pool3d)(functools.partial(_average_pool, 3))


def _max_pool(
    pool: Any,
    count: int,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Any:
    """onnxscript needs a kernel, a stride and a dilation for each axis."""
    has_dilations = len(dilation) == count or dilation == (1,)
    if len(kernel_size) == len(stride or kernel_size) == count and has_dilations:
        return NotImplemented
    window = kernel_size, stride or kernel_size, padding, dilation
    return pool(x, *(per_axis(item, count) for item in window), ceil_mode)


for _pool, _count in [(aten.max_pool2d, 2), (aten.max_pool3d, 3), (_MAXIMA[2], 2), (_MAXIMA[3], 3)]:
    decomposition(_pool)(functools.partial(_max_pool, _pool, _count))


@expansion(F.max_pool1d, torch.max_pool1d)
def max_pool1d(x: Tensor, *window: Any, **named: Any) -> Tensor:
    """Where no gradient is needed, PyTorch takes a kernel that fixes every size."""
    if (x.requires_grad and torch.is_grad_enabled()) or is_fixed(*x.shape):
        return NotImplemented
    named = {k: item for k, item in named.items() if item is not None and k != "return_indices"}
    return torch.max_pool1d_with_indices(x, *window, **named)[0]


@decomposition(aten.max_unpool2d, aten.max_unpool3d)
def max_unpool(x: Tensor, indices: Tensor, sizes: Sequence[Size], *window: Any) -> Tensor:
    """Each channel's indices count within its own flattened result."""
    outer = x.shape[: -len(sizes)]
    places, values = (item.flatten(len(outer)) for item in (indices, x))
    return x.new_zeros(*outer, math.prod(sizes)).scatter(-1, places, values).reshape(*outer, *sizes)
