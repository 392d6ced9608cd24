"""Activations, as layers and as the `activation` of other layers."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes, kinks
from irconv.core.graph import dtype, is_float
from irconv.frontends.keras.graph.builder import LayerBuilder, Unhandled, axis_list
from irconv.frontends.keras.graph.registry import lowering, operation
from irconv.frontends.keras.versions import FRAMEWORKS, derives_from

FORMULAS: dict[str, Callable[..., ir.Value]] = {
    "elu": lambda b, x: b.Elu(x),
    "exponential": lambda b, x: b.Exp(x),
    "gelu": lambda b, x: b.Gelu(x),
    "gelu_tanh": lambda b, x: b.Gelu(x, approximate="tanh"),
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
    "tanh": lambda b, x: b.Tanh(x),
}
_COMMON = "elu relu selu sigmoid silu swish=silu softmax softplus softsign tanh"
_NEWER = "hard_sigmoid hard_silu hard_tanh leaky_relu log_softmax relu6"
# For each module, its functions that equal a formula when called with one argument. The same name
# can mean two things: `keras.ops.gelu` is the tanh form, and Keras 2's hard sigmoid is steeper.
_FUNCTIONS = {
    "keras.activations": f"{_COMMON} {_NEWER} exponential gelu linear mish",
    "keras.ops": f"{_COMMON} {_NEWER} exp=exponential gelu=gelu_tanh",
    "tf_keras.activations": f"{_COMMON} exponential gelu hard_sigmoid=hard_sigmoid_2 linear mish",
    "tensorflow.nn": f"{_COMMON} gelu leaky_relu log_softmax relu6",
}


def name_of(function: Any) -> str | None:
    """The key in `FORMULAS` for a stock activation function, or None for any other."""
    if function is None:
        return "linear"
    loaded = tuple(name for name in FRAMEWORKS if name in sys.modules)
    return next((key for own, key in _known_functions(loaded) if own is function), None)


@functools.cache
def _known_functions(packages: tuple[str, ...]) -> list[tuple[Any, str]]:
    found = []
    for path, entries in _FUNCTIONS.items():
        package, _, inner = path.partition(".")
        for entry in entries.split() if package in packages else ():
            name, _, formula = entry.partition("=")
            module = getattr(sys.modules[package], inner)
            if hasattr(module, name):
                found.append((getattr(module, name), formula or name))
    return found


def activate(b: LayerBuilder, function: Any, x: ir.Value) -> ir.Value:
    """Apply a layer's `activation`, which may be a function or a layer."""
    b.note_preactivation(x)
    if derives_from(function, "Layer"):
        return b.call(function, x)
    name = name_of(function)
    if name == "linear" or (name is not None and is_float(x)):
        return FORMULAS[name](b, x)
    return b.apply(function, x)


@lowering("Activation", reads="activation", integers=True)
def activation(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    return activate(b, layer.activation, x)


@lowering("ReLU", reads="max_value negative_slope threshold", integers=True)
def relu(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    return rectified(b, x, layer.negative_slope, layer.max_value, layer.threshold)


@operation("ReLU")
def rectified(
    b: LayerBuilder, x: ir.Value, negative_slope: Any, max_value: Any, threshold: Any
) -> ir.Value:
    """The general ReLU, which is also the operation that `keras.activations.relu` records."""
    if not is_float(x):
        if negative_slope or threshold or max_value is not None:
            raise Unhandled
        has_sign = dtypes.is_signed(dtype(x))
        return b.cast(b.Max(b.cast(x, np.int64), 0), x) if has_sign else x
    slope, threshold = float(negative_slope), float(threshold)
    top = None if max_value is None else float(max_value)
    if top is None and not threshold:
        return b.LeakyRelu(x, alpha=slope) if slope else b.Relu(x)
    y = b.ThresholdedRelu(x, alpha=threshold) if threshold else x
    if top is not None:
        y = b.Clip(y, 0, top)
        is_relu6 = top == 6 and not threshold
        kinks.mark(y.producer(), kinks.Kink.FLAT if is_relu6 else kinks.Kink.FLAT_BELOW)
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
    """Softmax under a mask. Keras's versions differ on a fully masked row."""
    lowest = -3e4 if dtype(x) == np.float16 else -1e9
    if adds:
        return softmax_over(b, b.Add(x, b.Mul(b.Sub(1, b.cast(mask, x)), lowest)), axis)
    mask = b.Greater(mask, 0.5) if is_float(mask) else b.cast(mask, np.bool_)
    y = softmax_over(b, b.Where(mask, x, lowest), axis)
    return y if b.keras.is_2 else b.Where(mask, y, 0)


def softmax_over(b: LayerBuilder, x: ir.Value, axis: int | Sequence[int]) -> ir.Value:
    """Softmax over one axis, or jointly over several."""
    if len(axes := axis_list(axis, x)) == 1:
        return b.Softmax(x, axis=axes[0])
    powers = b.Exp(b.Sub(x, b.ReduceMax(x, axes)))
    return b.Div(powers, b.ReduceSum(powers, axes))
