"""Layers that move, pad, crop or repeat their input."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core.builder import END
from irconv.core.graph import dims, rank
from irconv.frontends.keras.graph.builder import LayerBuilder, channel_axis
from irconv.frontends.keras.graph.registry import each_rank, lowering


@lowering("Flatten", reads="data_format", integers=True)
def flatten(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    return b.Flatten(b.move_axis(x, channel_axis(layer), -1) if rank(x) > 1 else x)


@lowering("Reshape", reads="target_shape", integers=True)
def reshape(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    target = [int(size) for size in layer.target_shape]
    fixed = [size for size in dims(x)[1:] if isinstance(size, int)]
    if -1 in target and len(fixed) == rank(x) - 1:
        target[target.index(-1)] = math.prod(fixed) // -math.prod(target)
    return b.Reshape(x, [0, *target])


@lowering("Permute", reads="dims", integers=True)
def permute(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    return b.Transpose(x, perm=[0, *layer.dims])


@lowering("RepeatVector", reads="n", integers=True)
def repeat_vector(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    return b.Tile(b.Unsqueeze(x, [1]), [1, layer.n, 1])


@lowering(*each_rank("ZeroPadding{}"), reads="padding data_format", integers=True)
def zero_padding(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    pairs = np.reshape(layer.padding, (-1, 2)).tolist()
    if not np.any(pairs):
        return b.Identity(x)  # a new tensor, without the mask
    return b.channels_back(layer, b.pad(b.channels_first(layer, x), pairs))


@lowering(*each_rank("Cropping{}"), reads="cropping data_format", integers=True)
def cropping(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    before, after = np.reshape(layer.cropping, (-1, 2)).T.tolist()
    first = 2 if channel_axis(layer) == 1 else 1
    axes = list(range(first, first + len(before)))
    return b.Slice(x, before, [-amount or END for amount in after], axes)
