"""Ranges, windows, filled tensors and random draws."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from irconv.frontends.pytorch.aten.helpers import Size, constant
from irconv.frontends.pytorch.aten.registry import Value, aten, decomposition, op, translation


@translation(aten.scalar_tensor)
def scalar_tensor(number: Value, dtype: int = -1, **placement: Any) -> Value:
    """A float64 keeps all its digits."""
    if isinstance(number, float) and dtype == ir.DataType.DOUBLE:
        return constant(number, ir.DataType.DOUBLE)
    return NotImplemented


@translation(aten.full)
def full(size: Sequence[Value], fill: Value, dtype: int = -1, **placement: Any) -> Value:
    """A float64 keeps all its digits."""
    if isinstance(fill, float) and dtype == ir.DataType.DOUBLE:
        return op.Expand(constant(fill, ir.DataType.DOUBLE), size)
    return NotImplemented


@decomposition(aten.arange.start_step)
def arange(start: Any, end: Any, step: Any = 1, *, dtype: Any = None, **placement: Any) -> Tensor:
    """PyTorch counts the steps in float64 and multiplies, while Range adds them up in float32."""
    numbers = start, end, step
    if not all(isinstance(n, int | float) for n in numbers) or all(n == int(n) for n in numbers):
        return NotImplemented
    if dtype is not None and not dtype.is_floating_point:
        return NotImplemented
    steps = torch.arange(math.ceil((end - start) / step)).double()
    return (steps * step + start).to(dtype or torch.float32)


def _cosine_window(weights: Sequence[float], length: Size, periodic: bool, dtype: Any) -> Tensor:
    dtype = dtype or torch.float32
    if isinstance(length, int) and length <= 1:
        return torch.ones(length, dtype=dtype)
    phase = torch.arange(length).to(torch.promote_types(dtype, torch.float32))
    phase = phase * (2 * math.pi) / (length if periodic else length - 1)
    terms = (weight * torch.cos(order * phase) for order, weight in enumerate(weights[1:], 1))
    window = functools.reduce(torch.add, terms) + weights[0]
    if not isinstance(length, int):
        window = torch.where(torch.scalar_tensor(length) == 1, 1, window)
    return window.to(dtype)


@decomposition(aten.hann_window, aten.hann_window.periodic)
def hann_window(length: Size, periodic: bool = True, *, dtype: Any = None, **_: Any) -> Tensor:
    """A raised cosine that starts at 0."""
    return _cosine_window((0.5, -0.5), length, periodic, dtype)


@decomposition(aten.blackman_window, aten.blackman_window.periodic)
def blackman_window(length: Size, periodic: bool = True, *, dtype: Any = None, **_: Any) -> Tensor:
    """A sum of two cosines."""
    return _cosine_window((0.42, -0.5, 0.08), length, periodic, dtype)


@decomposition(
    aten.hamming_window,
    aten.hamming_window.periodic,
    aten.hamming_window.periodic_alpha,
    aten.hamming_window.periodic_alpha_beta,
)
def hamming_window(
    length: Size,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    *,
    dtype: Any = None,
    **_: Any,
) -> Tensor:
    """ONNX's HammingWindow has 25/46 where PyTorch has 0.54."""
    return _cosine_window((alpha, -beta), length, periodic, dtype)


@decomposition(aten.multinomial)
def multinomial(weights: Tensor, count: Size, replacement: bool = False, **_: Any) -> Tensor:
    """ONNX always draws with replacement. The top k of weight / Exp(1) is a draw without it."""
    if replacement or (isinstance(count, int) and count == 1):
        return NotImplemented
    return (weights / -torch.log(torch.rand_like(weights))).topk(count).indices
