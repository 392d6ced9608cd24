"""Helpers for sizes, broadcasting and dtypes, which the registry's entries share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from irconv.frontends.pytorch.aten.registry import Value, op

Size = Any  # an int, or a torch.SymInt if it is free


always = statically_known_true  # whether a condition holds at every size; it adds no guard


def is_fixed(*sizes: Size) -> bool:
    """Whether none of these sizes is free."""
    return all(isinstance(size, int) for size in sizes)


def is_traced(x: Any) -> bool:
    """Whether this is a tensor of a trace, whose numbers are not known."""
    return isinstance(x, FakeTensor) and x.constant is None


def same_shape(first: Sequence[Size], second: Sequence[Size]) -> bool:
    """Whether two shapes are equal at every size."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(always(a == b) for a, b in pairs)


def per_axis(setting: int | Sequence[int], count: int) -> list[int]:
    """A window's setting for each spatial axis. ATen lets one number stand for all."""
    items = [setting] if isinstance(setting, int) else list(setting)
    return items * count if len(items) == 1 else items


def along(vector: torch.Tensor, axis: int, rank: int) -> torch.Tensor:
    """Add trailing axes, so that the tensor broadcasts along `axis` of a tensor of this rank."""
    for _ in range(rank - 1 - axis % rank):
        vector = vector.unsqueeze(-1)
    return vector


def positions(x: torch.Tensor, axis: int) -> torch.Tensor:
    """Each element's index on one axis, in a shape that broadcasts against `x`."""
    return along(torch.arange(x.shape[axis]), axis, x.ndim)


def floating(x: torch.Tensor) -> torch.Tensor:
    """Integers and booleans as float32, which is how PyTorch's real functions take them."""
    return x if x.is_floating_point() or x.is_complex() else x.float()


def promoted(first: Any, second: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Two operands, each a tensor or a number, as tensors of their common dtype."""
    dtype = torch.result_type(first, second)
    a, b = (
        x.to(dtype) if torch.is_tensor(x) else torch.scalar_tensor(x, dtype=dtype)
        for x in (first, second)
    )
    return a, b


def constant(contents: Any, dtype: ir.DataType) -> Value:
    """An ONNX constant of exactly this dtype. A bare Python float would pass through float32."""
    return op.Constant(value=ir.tensor(contents, dtype=dtype))
