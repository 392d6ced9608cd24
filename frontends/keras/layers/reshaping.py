"""Layers that move, pad, crop, repeat or resample their input."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core.builder import END
from irconv.core.graph import dims, rank
from irconv.frontends.keras.builder import (
    LayerBuilder,
    Unhandled,
    channel_axis,
)
from irconv.frontends.keras.registry import lowering, ranked
from irconv.frontends.keras.versions import (
    dtype_of,
)

_INTERPOLATIONS: dict[str, dict[str, Any]] = {
    "nearest": {"mode": "nearest", "nearest_mode": "round_prefer_ceil"},
    "bilinear": {"mode": "linear"},
    "bicubic": {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
}
_REPEATING = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


@lowering("Flatten", reads="data_format")
def flatten(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    return b.Flatten(b.move_axis(x, channel_axis(layer), -1) if rank(x) > 1 else x)


@lowering("Reshape", reads="target_shape")
def reshape(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    target = [int(size) for size in layer.target_shape]
    if -1 in target and all(isinstance(size, int) for size in dims(x)[1:]):
        target = list(np.broadcast_to(0, dims(x)[1:]).reshape(target).shape)  # type: ignore[arg-type]
    return b.Reshape(x, [0, *target])


@lowering("Permute", reads="dims")
def permute(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    return b.transpose(x, [0, *layer.dims])


@lowering("RepeatVector", reads="n")
def repeat_vector(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    return b.Tile(b.Unsqueeze(x, [1]), [1, layer.n, 1])


@lowering(*ranked("ZeroPadding{}"), reads="padding data_format")
def zero_padding(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    pairs = np.reshape(layer.padding, (-1, 2)).tolist()
    return b.channels_back(layer, b.pad(b.channels_first(layer, x), pairs))


@lowering(*ranked("Cropping{}"), reads="cropping data_format")
def cropping(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    before, after = np.reshape(layer.cropping, (-1, 2)).T.tolist()
    first = 2 if channel_axis(layer) == 1 else 1
    axes = list(range(first, first + len(before)))
    return b.Slice(x, before, [-amount or END for amount in after], axes)


@lowering(*ranked("UpSampling{}"), reads="size data_format interpolation")
def upsampling(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    method = getattr(layer, "interpolation", "nearest")
    settings = _REPEATING if method == "nearest" else _interpolation(method)
    scales = np.array([1, 1, *np.atleast_1d(layer.size)], np.float32)
    return b.channels_back(layer, b.Resize(b.channels_first(layer, x), None, scales, **settings))


@lowering("Resizing", reads="height width interpolation data_format")
def resizing(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    if rank(x) != 4:
        raise Unhandled
    x = b.channels_first(layer, b.cast(x, dtype_of(layer.compute_dtype)))
    return b.channels_back(layer, resize(b, x, [layer.height, layer.width], layer.interpolation))


def resize(b: LayerBuilder, x: ir.Value, sizes: Any, method: str) -> ir.Value:
    """`x` has its channels first."""
    sizes = b.vector(*b.sizes(x, (0, 1)), sizes)
    return b.Resize(x, None, None, sizes, **_interpolation(method))


def _interpolation(method: str) -> dict[str, Any]:
    if method not in _INTERPOLATIONS:
        raise Unhandled
    return _INTERPOLATIONS[method]
