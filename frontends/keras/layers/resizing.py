"""Layers that resize or centre-crop an image. The lowerings hold for every input size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.graph import dims, dtype, is_float, rank, scalar
from irconv.frontends.keras.graph.builder import LayerBuilder, Unhandled, channel_axis
from irconv.frontends.keras.graph.registry import each_rank, lowering, operation
from irconv.frontends.keras.layers import resampling
from irconv.frontends.keras.versions import dtype_of

_Box = list[tuple[ir.Value, ir.Value]]  # the start and the length along the height and the width


@lowering(*each_rank("UpSampling{}"), reads="size data_format interpolation", integers=True)
def upsampling(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    method, factors = getattr(layer, "interpolation", "nearest"), np.atleast_1d(layer.size).tolist()
    if not all(isinstance(factor, int) for factor in factors):
        raise Unhandled
    y = resampling.enlarge(b, b.channels_first(layer, x), factors, method)
    return b.channels_back(layer, y if b.keras.is_2 else _as_dtype_of(b, y, x))


@lowering(
    "Resizing",
    reads="height width interpolation data_format antialias crop_to_aspect_ratio "
    "pad_to_aspect_ratio fill_value",
    integers=True,
)
def resizing(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    sizes, method = (layer.height, layer.width), layer.interpolation
    if b.keras.is_2:
        y = resize_keras_2(b, x, sizes, method, crop=layer.crop_to_aspect_ratio)
        return b.cast(y, dtype_of(layer.compute_dtype))
    return resize(
        b,
        x,
        sizes,
        interpolation=method,
        antialias=getattr(layer, "antialias", False),
        crop_to_aspect_ratio=layer.crop_to_aspect_ratio,
        pad_to_aspect_ratio=layer.pad_to_aspect_ratio,
        fill_value=layer.fill_value,
        data_format=layer.data_format,
    )


@operation("Resize")
def resize(
    b: LayerBuilder,
    x: Any,
    size: Sequence[int],
    *,
    interpolation: str,
    antialias: bool,
    crop_to_aspect_ratio: bool,
    pad_to_aspect_ratio: bool,
    fill_value: float,
    data_format: str | None,
) -> ir.Value:
    """Keras 3's resize, which keeps the dtype of the image."""
    x, sizes = _image(b, x), _sizes(size)
    data_format = data_format or b.keras.module.backend.image_data_format()
    axis = 1 if data_format == "channels_first" else -1
    y = b.move_axis(x, axis, 1)
    if crop_to_aspect_ratio:
        y = _cropped(b, y, _aspect_box(b, y, sizes))
    elif pad_to_aspect_ratio:
        y = _padded_to_aspect(b, y, sizes, fill_value)
    y = resampling.resize(b, y, sizes, interpolation, antialias)
    return b.move_axis(_as_dtype_of(b, y, x), 1, axis)


@operation("image.resize")
def resize_keras_2(
    b: LayerBuilder,
    x: Any,
    size: Sequence[int],
    method: str = "bilinear",
    preserve_aspect_ratio: bool = False,
    antialias: bool = False,
    *,
    crop: bool = False,
) -> ir.Value:
    """TensorFlow's resize, as Keras 2 uses it."""
    if preserve_aspect_ratio:
        raise Unhandled
    y, sizes = b.move_axis(_image(b, x), -1, 1), _sizes(size)
    y = _cropped(b, y, _aspect_box(b, y, sizes)) if crop else y
    return b.move_axis(resampling.resize(b, y, sizes, method, antialias), 1, -1)


@lowering("CenterCrop", reads="height width data_format", integers=True)
def center_crop(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    """Keras crops an image that is too small to the aspect ratio instead, and enlarges it."""
    if isinstance(x, ir.Value) and rank(x) == 3:
        return b.Squeeze(center_crop(b, layer, b.Unsqueeze(x, [0])), [0])
    x = b.cast(_image(b, x), dtype_of(layer.compute_dtype))
    sizes, y = _sizes((layer.height, layer.width)), b.channels_first(layer, x)
    spare = [b.Sub(b.size(y, 2 + axis), size) for axis, size in enumerate(sizes)]
    centre = [(b.Div(n, 2), b.constant([size])) for n, size in zip(spare, sizes, strict=True)]
    fits = b.GreaterOrEqual(b.Min(*spare), 0)
    if scalar(fits):
        return _cropped(b, x, centre, first=2 if channel_axis(layer) == 1 else 1)
    b.thresholds += zip(dims(y)[2:], sizes, strict=True)
    pairs = zip(centre, _aspect_box(b, y, sizes), strict=True)
    box = [(b.Where(fits, u[0], v[0]), b.Where(fits, u[1], v[1])) for u, v in pairs]
    # Resizing a crop that has the right size changes nothing, so one path serves both cases.
    y = resampling.resize(b, _cropped(b, y, box), sizes, "bilinear", antialias=False)
    return b.channels_back(layer, b.cast(y, x))


def _image(b: LayerBuilder, x: Any) -> ir.Value:
    if not isinstance(x, ir.Value) or rank(x) != 4:
        raise Unhandled
    return x


def _sizes(size: Any) -> list[int]:
    if isinstance(size, ir.Value) or not all(isinstance(n, int | np.integer) for n in size):
        raise Unhandled
    return [int(n) for n in size]


def _as_dtype_of(b: LayerBuilder, y: ir.Value, x: ir.Value) -> ir.Value:
    if is_float(x) or not is_float(y):
        return b.cast(y, x)
    if not dtypes.is_integer(dtype(x)):
        raise Unhandled
    bounds = dtypes.iinfo(dtype(x))
    return b.cast(b.Clip(b.Round(y), float(bounds.min), float(bounds.max)), x)


def _at_aspect(b: LayerBuilder, x: ir.Value, sizes: Sequence[int]) -> list[ir.Value]:
    """The height that gives the image the aspect ratio of `sizes`, and likewise the width."""
    return [b.Div(b.Mul(b.size(x, 3 - axis), sizes[axis]), sizes[1 - axis]) for axis in (0, 1)]


def _aspect_box(b: LayerBuilder, x: ir.Value, sizes: Sequence[int]) -> _Box:
    box = []
    for size, fitting in zip(b.sizes(x, (2, 3)), _at_aspect(b, x, sizes), strict=True):
        length = b.Max(b.Min(size, fitting), 1)
        box.append((b.Div(b.Sub(size, length), 2), length))
    return box


def _cropped(b: LayerBuilder, x: ir.Value, box: _Box, first: int = 2) -> ir.Value:
    starts = b.vector(*(start for start, _ in box))
    ends = b.vector(*(b.Add(start, length) for start, length in box))
    return b.Slice(x, starts, ends, [first, first + 1])


def _padded_to_aspect(b: LayerBuilder, x: ir.Value, sizes: Sequence[int], fill: float) -> ir.Value:
    pairs = zip(b.sizes(x, (2, 3)), _at_aspect(b, x, sizes), strict=True)
    margins = [b.Div(b.Sub(b.Max(size, fitting), size), 2) for size, fitting in pairs]
    return b.pad(x, [(margin, margin) for margin in margins], b.cast(b.constant(float(fill)), x))
