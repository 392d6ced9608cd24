"""Dropout and noise, which do nothing in inference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core.graph import dims, is_float, rank
from irconv.core.training import Kind
from irconv.frontends.keras.graph.builder import LayerBuilder, channel_axis
from irconv.frontends.keras.graph.registry import ALL_SETTINGS, each_rank, lowering


def add_dropout(b: LayerBuilder, x: ir.Value, rate: Any, shared: Sequence[int] = ()) -> ir.Value:
    """Apply dropout to `x`. `shared` lists the axes along which the mask is broadcast."""
    if b.modes is None:
        keeps_rate = is_float(x) and 0 < rate < 1
        return b.Dropout(x, b.constant(float(rate))) if keeps_rate else x
    if not _is_active(b, x, rate):
        return x
    if shared:
        return b.marked(x, Kind.SHARED_DROPOUT, rate=float(rate), shared=list(shared))
    return b.Dropout(x, b.constant(float(rate)))


@lowering("Dropout", reads=ALL_SETTINGS, integers=True)
def dropout(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    return add_dropout(b, x, layer.rate, _shared_axes(b, layer, x))


@lowering(*each_rank("SpatialDropout{}"), reads=ALL_SETTINGS, integers=True)
def spatial_dropout(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    channels = channel_axis(layer) % rank(x)
    return add_dropout(b, x, layer.rate, [axis for axis in range(1, rank(x)) if axis != channels])


@lowering("StochasticDepth", reads="drop_path_rate", integers=True)
def stochastic_depth(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    """The layer of ConvNeXt in `keras.applications`."""
    return add_dropout(b, x, layer.drop_path_rate, list(range(1, rank(x)))) if b.modes else x


@lowering("AlphaDropout", reads=ALL_SETTINGS, integers=True)
def alpha_dropout(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    if not _is_active(b, x, layer.rate):
        return x
    settings: dict[str, Any] = {"shared": shared} if (shared := _shared_axes(b, layer, x)) else {}
    return b.marked(x, Kind.ALPHA_DROPOUT, rate=float(layer.rate), **settings)


@lowering("GaussianDropout", reads=ALL_SETTINGS, integers=True)
def gaussian_dropout(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    if not _is_active(b, x, layer.rate):
        return x
    return b.marked(x, Kind.GAUSSIAN_DROPOUT, rate=float(layer.rate))


@lowering("GaussianNoise", reads=ALL_SETTINGS, integers=True)
def gaussian_noise(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    if not _is_active(b, x, layer.stddev, limit=np.inf):
        return x
    return b.marked(x, Kind.GAUSSIAN_NOISE, stddev=float(layer.stddev))


def _is_active(b: LayerBuilder, x: Any, amount: Any, limit: float = 1) -> bool:
    """Whether the layer adds noise in training that the IR can hold. Notes other noise."""
    if not b.is_training:
        return False
    if not isinstance(amount, int | float | np.number):
        b.note("noise whose strength is a tensor")
    elif amount <= 0:
        return False
    elif amount >= limit:
        b.note("dropout that keeps nothing")
    elif not isinstance(x, ir.Value) or not is_float(x):
        b.note("noise on something other than one float tensor")
    else:
        return True
    return False


def _shared_axes(b: LayerBuilder, layer: Any, x: ir.Value) -> list[int]:
    """The axes along which `noise_shape` broadcasts the mask."""
    shape = layer.noise_shape
    if shape is None or not b.is_training or not isinstance(x, ir.Value):
        return []
    sizes = list(shape) if isinstance(shape, list | tuple) else [shape]
    missing = rank(x) - len(sizes)
    is_plain = all(isinstance(size, int | np.integer | None) for size in sizes)
    if not is_plain or missing < 0 or (missing and None in sizes):  # a None counts from the front
        b.note("dropout with this noise_shape")
        return []
    pairs = zip([1] * missing + sizes, dims(x), strict=True)
    return [axis for axis, (size, own) in enumerate(pairs) if size == 1 and own != 1]
