"""Activations, as layers and as the `activation` of other layers."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core.graph import dtype, is_float
from irconv.frontends.keras.builder import (
    LayerBuilder,
    axis_list,
)
from irconv.frontends.keras.registry import lowering
from irconv.frontends.keras.versions import (
    KERAS_2,
    derives_from,
    package_of,
)

FORMULAS: dict[str, Callable[..., ir.Value]] = {
    "elu": lambda b, x: b.Elu(x),
    "exponential": lambda b, x: b.Exp(x),
    "gelu": lambda b, x: b.Gelu(x),
    "hard_sigmoid": lambda b, x: b.HardSigmoid(x, alpha=1 / 6, beta=0.5),
    "hard_sigmoid_2": lambda b, x: b.HardSigmoid(x, alpha=0.2, beta=0.5),
    "hard_silu": lambda b, x: b.HardSwish(x),
    "hard_tanh": lambda b, x: b.Clip(x, -1, 1),
    "leaky_relu": lambda b, x: b.LeakyRelu(x, alpha=0.2),
    "linear": lambda b, x: x,
    "log_softmax": lambda b, x: b.LogSoftmax(x, axis=-1),
    "mish": lambda b, x: b.Mish(x),
    "relu": lambda b, x: b.Relu(x),
    "relu6": lambda b, x: b.Clip(x, 0, 6),
    "selu": lambda b, x: b.Selu(x),
    "sigmoid": lambda b, x: b.Sigmoid(x),
    "silu": lambda b, x: b.Mul(x, b.Sigmoid(x)),
    "softmax": lambda b, x: b.Softmax(x, axis=-1),
    "softplus": lambda b, x: b.Softplus(x),
    "softsign": lambda b, x: b.Softsign(x),
    "swish": lambda b, x: b.Mul(x, b.Sigmoid(x)),
    "tanh": lambda b, x: b.Tanh(x),
}
_OWN_FUNCTIONS = re.compile(r"(tf_)?keras\.src\.(activations|ops)\b.*|tensorflow\.python\.ops\..*")


def name_of(function: Any) -> str | None:
    """A key of `FORMULAS`, if the function is the framework's own."""
    name = "linear" if function is None else getattr(function, "__name__", None)
    if function is not None and not _OWN_FUNCTIONS.fullmatch(str(function.__module__)):
        return None
    if name == "hard_sigmoid" and package_of(function) == KERAS_2:
        return "hard_sigmoid_2"  # it has another slope
    return name if name in FORMULAS else None


def activate(b: LayerBuilder, function: Any, x: ir.Value) -> ir.Value:
    if derives_from(function, "Layer"):
        return b.call(function, x)
    name = name_of(function)
    return b.apply(function, x) if name is None else FORMULAS[name](b, x)


@lowering("Activation", reads="activation")
def activation(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    return activate(b, layer.activation, x)


@lowering("ReLU", reads="max_value negative_slope threshold")
def relu(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    slope, threshold = float(layer.negative_slope), float(layer.threshold)
    top = None if layer.max_value is None else float(layer.max_value)
    if top is None and not threshold:
        return b.LeakyRelu(x, alpha=slope) if slope else b.Relu(x)
    y = b.ThresholdedRelu(x, alpha=threshold) if threshold else x
    y = y if top is None else b.Clip(y, 0, top)
    return b.Sub(y, b.Mul(b.Relu(b.Sub(threshold, x)), slope)) if slope else y


@lowering("LeakyReLU", reads="alpha negative_slope")
def leaky_relu(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    return b.LeakyRelu(x, alpha=float(layer.alpha if b.keras.is_2 else layer.negative_slope))


@lowering("ELU", reads="alpha")
def elu(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    return b.Elu(x, alpha=float(layer.alpha))


@lowering("ThresholdedReLU", reads="theta")
def thresholded_relu(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    return b.ThresholdedRelu(x, alpha=float(layer.theta))


@lowering("PReLU", reads="shared_axes")
def prelu(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    return b.PRelu(x, b.weight(layer.alpha, x))


@lowering("Softmax", reads="axis robust_masking")
def softmax(b: LayerBuilder, layer: Any, x: ir.Value, *, mask: Any = None) -> ir.Value:
    if mask is None:
        return softmax_over(b, x, layer.axis)
    adds = b.keras.is_2 and not getattr(layer, "robust_masking", False)
    return masked_softmax(b, x, b.tensor(mask), layer.axis, adds)


def masked_softmax(b: LayerBuilder, x: ir.Value, mask: ir.Value, axis: Any, adds: bool) -> ir.Value:
    """The versions of Keras differ where a whole row is masked."""
    lowest = -3e4 if dtype(x) == np.float16 else -1e9
    if adds:
        return softmax_over(b, b.Add(x, b.Mul(b.Sub(1, b.cast(mask, x)), lowest)), axis)
    mask = b.Greater(mask, 0.5) if is_float(mask) else b.cast(mask, np.bool_)
    y = softmax_over(b, b.Where(mask, x, lowest), axis)
    return y if b.keras.is_2 else b.Where(mask, y, 0)


def softmax_over(b: LayerBuilder, x: ir.Value, axis: int | Sequence[int]) -> ir.Value:
    if len(axes := axis_list(axis, x)) == 1:
        return b.Softmax(x, axis=axes[0])
    powers = b.Exp(b.Sub(x, b.ReduceMax(x, axes)))
    return b.Div(powers, b.ReduceSum(powers, axes))
