"""Runs code for quantised tensors on floats, which `torch.export` can trace.

A quantised tensor is simulated by its real numbers, and it carries the grid that they lie on. Each
operator computes in floats, and then rounds its result as PyTorch's quantised kernel does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

from irconv.core.errors import SourceError
from irconv.frontends.pytorch import graphs
from irconv.frontends.pytorch.aten.quantisers import dequantize, quantize

INTEGERS = {torch.quint8: torch.uint8, torch.qint8: torch.int8}
_GRID = "irconv_grid"  # an attribute of a tensor

# PyTorch's ordinary functions that take quantised tensors, by how they treat the grid.
_EXACT = """
    __getitem__ channel_shuffle chunk clone contiguous cpu detach dropout expand expand_as flatten
    max_pool1d max_pool2d max_pool3d narrow permute pixel_shuffle pixel_unshuffle relu repeat
    reshape select split squeeze t transpose unbind unflatten unsqueeze view
"""
_ROUNDED = "cat clamp concat hardtanh leaky_relu pad relu6 stack"
_AVERAGING = """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d avg_pool1d avg_pool2d avg_pool3d
    interpolate mean
"""
_RANGES = {"hardsigmoid": (0, 1), "sigmoid": (0, 1), "tanh": (-1, 1)}  # each has a grid of its own


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, var: Tensor, eps: float) -> Tensor:
    return F.batch_norm(x, mean, var, weight, bias, eps=eps)


# `torch.ops.quantized`, without the arguments that give the result's grid.
_KERNELS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("batch_norm", "batch_norm1d", "batch_norm2d", "batch_norm3d"), _batch_norm),
    **{
        name: getattr(torch, name) for name in ("add", "cat", "matmul", "mul", "sigmoid", "softmax")
    },
    **{name: getattr(F, name) for name in ("group_norm", "hardswish", "layer_norm")},
    "elu": torch.ops.aten.elu,
    "instance_norm": lambda x, weight, bias, eps: F.instance_norm(
        x, None, None, weight, bias, eps=eps
    ),
    "leaky_relu": lambda x, slope, inplace: F.leaky_relu(x, slope),
}


class Grid(NamedTuple):
    """The numbers that a quantised tensor can hold."""

    scale: float
    zero_point: int
    dtype: torch.dtype  # of the integers


def grid_of(x: Any) -> Grid | None:
    """The grid of a simulated tensor. Anything else gives None."""
    return getattr(x, _GRID, None) if torch.is_tensor(x) else None


class Simulation(torch.overrides.TorchFunctionMode):
    """Inside, `torch.quantize_per_tensor` gives simulated tensors, and operators take them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.quantize_per_tensor:
            return _quantised(*args, **kwargs)
        grid: Any = next(filter(None, map(grid_of, pytree.tree_leaves((args, kwargs)))), None)
        if grid is None:
            return func(*args, **kwargs)
        name = getattr(func, "_qualified_op_name", None) or func.__name__
        if func == Tensor.is_quantized.__get__:  # type: ignore[attr-defined]
            return True
        if name == "dequantize":
            return args[0].clone()
        if name.startswith("quantized::"):
            return _kernel(name.removeprefix("quantized::"), func, grid, args, kwargs)
        if name.removesuffix("_") in _AVERAGING.split() and args:
            # Averages of integers tie often. Computed as such, they round alike everywhere.
            levels = func((args[0] / grid.scale).round(), *args[1:], **kwargs)
            return _rounded(levels, grid, step=1.0)
        result = func(*args, **kwargs)
        if not any(map(torch.is_tensor, pytree.tree_leaves(result))):
            return result
        plain = name if name.startswith("_") else name.removesuffix("_")
        if plain in _EXACT.split():
            return pytree.tree_map_only(Tensor, lambda y: _tagged(y, grid), result)
        if plain in _RANGES:
            low, high = _RANGES[plain]
            zero_point = torch.iinfo(grid.dtype).min - 256 * low // (high - low)
            grid = Grid((high - low) / 256, zero_point, grid.dtype)
        elif plain not in _ROUNDED.split():
            raise _refusal(name)
        rounded = _rounded(result, grid)
        return _tagged(result.copy_(rounded), grid) if args and result is args[0] else rounded


def _quantised(input: Tensor, scale: Any, zero_point: Any, dtype: torch.dtype) -> Tensor:
    if dtype not in INTEGERS:
        raise _refusal(str(dtype))
    return _rounded(input, Grid(float(scale), int(zero_point), INTEGERS[dtype]))


def _rounded(x: Tensor, grid: Grid, step: float | None = None) -> Tensor:
    """Round to the grid. `step` is one level in the units of `x`, if that is not the scale."""
    scale = torch.scalar_tensor(grid.scale)
    zero_point = torch.scalar_tensor(grid.zero_point, dtype=grid.dtype)
    levels = quantize(x, scale if step is None else torch.scalar_tensor(step), zero_point)
    return _tagged(dequantize(levels, scale, zero_point, 0), grid)


def _tagged(x: Tensor, grid: Grid) -> Tensor:
    if x.is_floating_point():
        setattr(x, _GRID, grid)
    return x


def _kernel(name: str, func: Any, grid: Grid, args: Any, kwargs: Any) -> Tensor:
    if name == "relu6":
        return _rounded(F.relu6(args[0]), grid)
    plain = name if name in _KERNELS else name.removesuffix("_relu").removesuffix("_scalar")
    if plain in ("add", "mul") and len(args) == 2 and isinstance(args[1], int | float):
        y, grid = (_add_number if plain == "add" else _multiply_by_number)(args[0], args[1], grid)
    elif plain in _KERNELS:
        given = graphs.bind(func.default, args, kwargs)
        prefix = "output_" if "output_scale" in given else ""
        scale, zero_point = given.pop(f"{prefix}scale"), given.pop(f"{prefix}zero_point")
        y = _KERNELS[plain](*given.values())
        grid = grid if scale is None else Grid(float(scale), int(zero_point), grid.dtype)
    else:
        raise _refusal(f"torch.ops.quantized.{name}")
    return _rounded(y.relu() if "_relu" in name.removeprefix(plain) else y, grid)


def _add_number(x: Tensor, number: float, grid: Grid) -> tuple[Tensor, Grid]:
    """The zero point moves. If it would leave the integers' range, the grid is stretched."""
    limits, steps = torch.iinfo(grid.dtype), round(number / grid.scale)
    moved = grid.zero_point - steps
    span = max(limits.max, moved) - min(limits.min, moved)
    zero_point = min(max(moved, limits.min), limits.max)
    return x + steps * grid.scale, Grid(grid.scale * span / 255, zero_point, grid.dtype)


def _multiply_by_number(x: Tensor, number: float, grid: Grid) -> tuple[Tensor, Grid]:
    limits = torch.iinfo(grid.dtype)
    zero_point = grid.zero_point if number > 0 else limits.min + limits.max - grid.zero_point
    if number == 0:
        return x * 0, Grid(1.0, 0, grid.dtype)
    return x * number, Grid(grid.scale * abs(number), zero_point, grid.dtype)


def _refusal(what: str) -> SourceError:
    return SourceError(
        f"The model uses {what} on a quantised tensor, and irconv does not know how that rounds.\n"
        "Dequantise before that step, or convert the model that this one was quantised from."
    )
