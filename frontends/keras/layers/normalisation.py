"""Normalisations. As in Keras, they compute in the dtype of their weights."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core.graph import dtype, rank
from irconv.core.training import Kind
from irconv.frontends.keras.graph.builder import LayerBuilder, Unhandled, axis_list, fixed_size
from irconv.frontends.keras.graph.registry import lowering
from irconv.frontends.keras.versions import dtype_of


def _widened(b: LayerBuilder, x: ir.Value) -> ir.Value:
    return x if dtype(x) == np.float64 else b.cast(x, np.float32)


def _scale_and_offset(b: LayerBuilder, layer: Any, x: ir.Value, count: int) -> list[ir.Value]:
    return [
        b.optional(layer.gamma, x) or b.constant(np.ones(count), x),
        b.optional(layer.beta, x) or b.constant(np.zeros(count), x),
    ]


@lowering(
    "BatchNormalization",
    reads="axis momentum epsilon center scale synchronized renorm renorm_clipping renorm_momentum",
    integers=True,
)
def batch(b: LayerBuilder, layer: Any, x: ir.Value, *, mask: Any = None) -> ir.Value:
    """The mask only affects the batch statistics in training."""
    axis, *others = axis_list(layer.axis, x)
    if others or axis == 0:
        raise Unhandled
    wide = b.move_axis(_widened(b, x), axis, 1)
    y = b.BatchNormalization(
        wide,
        *_scale_and_offset(b, layer, wide, layer.moving_mean.shape[0]),
        b.weight(layer.moving_mean, wide),
        b.weight(layer.moving_variance, wide),
        epsilon=float(layer.epsilon),
        momentum=float(layer.momentum),
    )
    if b.modes is not None:
        _mark_statistics(b, layer, y, mask)
    return b.cast(b.move_axis(y, 1, axis), dtype_of(layer.compute_dtype))


def _mark_statistics(b: LayerBuilder, layer: Any, y: ir.Value, mask: Any) -> None:
    if not (b.is_training and layer.trainable):
        b.mark(y, Kind.FIXED_STATISTICS)
        return
    is_fused = b.keras.is_2 and bool(layer.fused)  # which ignores a mask
    b.mark(y, Kind.BATCH_STATISTICS)
    if getattr(layer, "renorm", False):
        b.mark(y, Kind.OTHER, "batch renormalisation")
    if mask is not None and not is_fused:
        b.mark(y, Kind.OTHER, "batch statistics that leave out masked steps")


@lowering("LayerNormalization", reads="axis epsilon center scale rms_scaling")
def layer_wise(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    axes = axis_list(layer.axis, x)
    if getattr(layer, "rms_scaling", False):
        raise Unhandled
    if [axis % rank(x) for axis in np.atleast_1d(layer.axis)] != axes:
        raise Unhandled  # the order of the weights' axes differs between versions
    order = [axis for axis in range(rank(x)) if axis not in axes] + axes
    wide = b.transpose(_widened(b, x), order)
    scale = b.optional(layer.gamma, wide)
    scale = scale or b.constant(np.ones([fixed_size(x, axis) for axis in axes]), wide)
    y = b.LayerNormalization(
        wide, scale, b.optional(layer.beta, wide), axis=-len(axes), epsilon=float(layer.epsilon)
    )
    return b.cast(b.transpose(y, np.argsort(order).tolist()), dtype_of(layer.compute_dtype))


@lowering("GroupNormalization", reads="groups axis epsilon center scale")
def group_wise(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    if layer.axis not in (-1, 1) or rank(x) < 3:
        raise Unhandled
    wide, count = b.move_axis(_widened(b, x), layer.axis, 1), fixed_size(x, layer.axis)
    operands, epsilon = [wide, *_scale_and_offset(b, layer, wide, count)], float(layer.epsilon)
    if layer.groups in (-1, count):
        y = b.InstanceNormalization(*operands, epsilon=epsilon)
    else:
        y = b.GroupNormalization(*operands, num_groups=layer.groups, epsilon=epsilon)
    return b.cast(b.move_axis(y, 1, layer.axis), dtype_of(layer.compute_dtype))


@lowering("RMSNormalization", reads="axis epsilon")
def root_mean_square(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    wide = _widened(b, x)
    power = b.ReduceMean(b.Mul(wide, wide), axis_list(layer.axis, x))
    y = b.Div(wide, b.Sqrt(b.Add(power, float(layer.epsilon))))
    return b.cast(b.Mul(y, b.weight(layer.scale, wide)), x)


@lowering("UnitNormalization", reads="axis")
def unit(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    return unit_length(b, x, layer.axis, 1e-12)


def unit_length(b: LayerBuilder, x: ir.Value, axis: Any, epsilon: float) -> ir.Value:
    """L2-normalise. Keras 3 clamps the norm at `epsilon`, and Keras 2 at a fixed value."""
    squares = b.ReduceSum(b.Mul(x, x), axis_list(axis, x))
    return b.Div(x, b.Sqrt(b.Max(squares, 1e-12 if b.keras.is_2 else epsilon**2)))


@lowering("Normalization", reads="axis mean variance invert", integers=True)
def standardisation(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    """`call` reads the layer's `mean` and `variance`, which are copies of its weights."""
    x = b.cast(x, dtype_of(layer.compute_dtype))
    mean, variance = (_statistic(b, layer, name, x) for name in ("mean", "variance"))
    spread = b.Max(b.Sqrt(variance), b.keras.module.backend.epsilon())
    return b.Add(b.Mul(x, spread), mean) if layer.invert else b.Div(b.Sub(x, mean), spread)


def _statistic(b: LayerBuilder, layer: Any, name: str, like: ir.Value) -> ir.Value:
    """The statistic as a weight, or as a constant if the weight is missing or differs."""
    copy, variable = b.keras.to_numpy(getattr(layer, name)), getattr(layer, f"adapt_{name}", None)
    if variable is None or not np.array_equal(b.keras.to_numpy(variable).ravel(), copy.ravel()):
        return b.constant(copy, like)
    is_aligned = copy.shape[copy.ndim - len(variable.shape) :] == tuple(variable.shape)
    weight = b.weight(variable, like)
    return weight if is_aligned else b.reshape(weight, copy.shape)
