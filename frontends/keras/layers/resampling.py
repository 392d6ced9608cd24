"""Reproduces TensorFlow's image resizing, which both Keras versions use, with channels first.

ONNX's Resize is used where it means the same. Elsewhere each axis is a weighted sum of gathered
pixels. Positions are computed in float32 and in TensorFlow's order, so that ties round the same
way. At fixed sizes they fold into constant indices and weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core.graph import dims, dtype, is_float, rank
from irconv.frontends.keras.graph.builder import LayerBuilder, Unhandled

_REPEATING = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
_CUBIC = {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1}
_CUBIC_STEPS = 1024  # TensorFlow looks its cubic weights up in a table of this many steps


def enlarge(b: LayerBuilder, x: ir.Value, factors: Sequence[int], method: str) -> ir.Value:
    """Resize by whole factors. As in TensorFlow, only `nearest` keeps an integer dtype."""
    _check_back_end(b, method)
    settings: dict[str, Any] | None = None
    if method == "nearest" and (is_float(x) or dtype(x) in (np.uint8, np.int8, np.int32)):
        settings = _REPEATING
    elif method == "bilinear":
        settings = {"mode": "linear"}
    elif method == "bicubic" and all(_CUBIC_STEPS % (2 * factor) == 0 for factor in factors):
        settings = _CUBIC
    x = x if method == "nearest" or is_float(x) else b.cast(x, np.float32)
    if settings is not None:
        return b.Resize(x, None, np.array([1, 1, *factors], np.float32), **settings)
    for axis, factor in enumerate(factors, start=2):
        x = _resampled(b, x, axis, b.Mul(b.size(x, axis), factor), method, antialias=False)
    return x


def resize(
    b: LayerBuilder, x: ir.Value, sizes: Sequence[int], method: str, antialias: bool
) -> ir.Value:
    """Resize to a fixed height and width. Only `nearest` keeps an integer dtype."""
    _check_back_end(b, method)
    pairs = list(zip(dims(x)[2:], sizes, strict=True))
    if method == "nearest":
        if all(isinstance(old, int) and new % old == 0 for old, new in pairs):
            return enlarge(b, x, [new // old for old, new in pairs], method)  # type: ignore[operator]
    elif not is_float(x):
        x = b.cast(x, np.float32)
    may_shrink = not all(isinstance(old, int) and old <= new for old, new in pairs)
    if method == "bilinear" and not (antialias and may_shrink):
        return b.Resize(x, None, None, b.vector(*b.sizes(x, (0, 1)), sizes), mode="linear")
    for axis, size in enumerate(sizes, start=2):
        x = _resampled(b, x, axis, b.constant([size]), method, antialias)
    return x


def _check_back_end(b: LayerBuilder, method: str) -> None:
    is_known = method in ("nearest", "area", *_FILTERS)
    if not is_known or (b.keras.back_end() == "torch" and method == "bicubic"):
        raise Unhandled  # PyTorch has another cubic kernel


def _resampled(
    b: LayerBuilder, x: ir.Value, axis: int, size: ir.Value, method: str, antialias: bool
) -> ir.Value:
    old, new = (b.cast(b.Squeeze(n, [0]), np.float32) for n in (b.size(x, axis), size))
    pixels = b.cast(b.Range(0, b.Squeeze(size, [0]), 1), np.float32)

    def gathered(places: ir.Value) -> ir.Value:
        return b.Gather(x, b.cast(b.Min(b.Max(places, 0), b.Sub(old, 1)), np.int64), axis=axis)

    def weighted(places: ir.Value, weights: ir.Value) -> ir.Value:
        weights = b.cast(weights, x)
        if trailing := list(range(2, rank(x) - axis + 1)):
            weights = b.Unsqueeze(weights, trailing)
        return b.ReduceSum(b.Mul(gathered(places), weights), [axis + 1], keepdims=0)

    if method == "nearest":
        return gathered(b.Floor(b.Mul(b.Add(pixels, 0.5), b.Div(old, new))))
    pixels = b.Unsqueeze(pixels, [1])
    if method == "area":
        return weighted(*_area(b, pixels, b.Div(old, new)))
    if method == "bicubic" and not antialias:
        places, weights = _tabulated_cubic(b, pixels, b.Div(old, new))
    else:
        step = b.Reciprocal(b.Div(new, old))
        places, weights = _filtered(b, pixels, step, method, antialias)
    weights = b.Where(b.And(b.GreaterOrEqual(places, 0), b.Less(places, old)), weights, 0)
    return weighted(places, b.Div(weights, b.ReduceSum(weights, [1])))


def _window_positions(b: LayerBuilder, first: ir.Value, span: ir.Value) -> ir.Value:
    """The pixel positions, starting at `first`, that a window of width `span` can touch."""
    count = b.Add(b.cast(b.Ceil(span), np.int64), 1)
    return b.Add(first, b.cast(b.Range(0, count, 1), np.float32))


def _area(b: LayerBuilder, pixels: ir.Value, step: ir.Value) -> tuple[ir.Value, ir.Value]:
    start, end = b.Mul(pixels, step), b.Mul(b.Add(pixels, 1), step)
    places = _window_positions(b, b.Floor(start), step)
    overlap = b.Relu(b.Sub(b.Min(b.Add(places, 1), end), b.Max(places, start)))
    is_inside = b.And(b.Less(places, start), b.Greater(b.Add(places, 1), end))
    return places, b.Where(is_inside, 1.0, b.Div(overlap, step))


def _tabulated_cubic(
    b: LayerBuilder, pixels: ir.Value, step: ir.Value
) -> tuple[ir.Value, ir.Value]:
    centres = b.Sub(b.Mul(b.Add(pixels, 0.5), step), 0.5)
    below, offsets = b.Floor(centres), b.constant([-1.0, 0.0, 1.0, 2.0])
    fraction = b.Div(b.Round(b.Mul(b.Sub(centres, below), _CUBIC_STEPS)), _CUBIC_STEPS)
    return b.Add(below, offsets), _keys_cubic(b, b.Abs(b.Sub(offsets, fraction)))


def _filtered(
    b: LayerBuilder, pixels: ir.Value, step: ir.Value, method: str, antialias: bool
) -> tuple[ir.Value, ir.Value]:
    radius, kernel = _FILTERS[method]
    stretch = b.Max(step, 1) if antialias else b.constant(1.0)
    centres, reach = b.Mul(b.Add(pixels, 0.5), step), b.Mul(stretch, radius)
    places = _window_positions(b, b.Ceil(b.Sub(b.Sub(centres, reach), 0.5)), b.Mul(reach, 2))
    distance = b.Abs(b.Mul(b.Sub(b.Add(places, 0.5), centres), b.Reciprocal(stretch)))
    last = b.Floor(b.Sub(b.Add(centres, reach), 0.5))
    inside = b.And(b.Less(distance, radius), b.LessOrEqual(places, last))
    return places, b.Where(inside, kernel(b, distance), 0)


def _polynomial(b: LayerBuilder, x: ir.Value, *coefficients: float) -> ir.Value:
    total = b.constant(float(coefficients[0]))
    for coefficient in coefficients[1:]:
        total = b.Add(b.Mul(total, x), coefficient)
    return total


def _keys_cubic(b: LayerBuilder, x: ir.Value) -> ir.Value:
    near, far = _polynomial(b, x, 1.5, -2.5, 0, 1), _polynomial(b, x, -0.5, 2.5, -4, 2)
    return b.Where(b.Less(x, 1), near, far)


def _mitchell_cubic(b: LayerBuilder, x: ir.Value) -> ir.Value:
    near = _polynomial(b, x, 7 / 6, -2, 0, 8 / 9)
    return b.Where(b.Less(x, 1), near, _polynomial(b, x, -7 / 18, 2, -10 / 3, 16 / 9))


def _lanczos(b: LayerBuilder, x: ir.Value, radius: int) -> ir.Value:
    angle = b.Mul(b.Max(x, 1e-4), math.pi)  # the limit at 0 is 1
    waves = b.Mul(b.Sin(angle), b.Sin(b.Div(angle, radius)))
    return b.Div(b.Mul(waves, radius), b.Mul(angle, angle))


# The radius of each filter, and its weight at a distance inside that radius.
_FILTERS: dict[str, tuple[float, Callable[[LayerBuilder, ir.Value], ir.Value]]] = {
    "bilinear": (1, lambda b, x: b.Sub(1, x)),
    "bicubic": (2, _keys_cubic),
    "mitchellcubic": (2, _mitchell_cubic),
    "gaussian": (1.5, lambda b, x: b.Exp(b.Mul(b.Mul(x, x), -2))),
    "lanczos3": (3, lambda b, x: _lanczos(b, x, 3)),
    "lanczos5": (5, lambda b, x: _lanczos(b, x, 5)),
}
