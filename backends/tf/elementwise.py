"""Arithmetic, logic and activations."""

from __future__ import annotations

import operator

import onnx_ir as ir

from irconv.backends.tf.graph import Graph, Tensor, lowering, tf
from irconv.core import dtypes
from irconv.core.graph import dtype, is_float, is_rounded_quotient, kind, scalar
from irconv.core.ops import limits

_SAME_NAME = """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Reciprocal Round Sigmoid
    Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh
"""
_UNARY = {name: f"math.{name.lower()}" for name in _SAME_NAME.split()}
_UNARY |= {"IsInf": "math.is_inf", "IsNaN": "math.is_nan", "Neg": "negative", "Not": "logical_not"}
_UNARY |= {"BitwiseNot": "bitwise.invert", "Relu": "nn.relu", "Selu": "nn.selu", "Elu": "nn.elu"}
BINARY = {
    **{"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "realdiv", "Pow": "pow"},
    **{"Equal": "equal", "Greater": "greater", "GreaterOrEqual": "greater_equal"},
    **{"Less": "less", "LessOrEqual": "less_equal", "Max": "maximum", "Min": "minimum"},
    **{name: f"math.logical_{name.lower()}" for name in ("And", "Or", "Xor")},
    **{f"Bitwise{name}": f"bitwise.bitwise_{name.lower()}" for name in ("And", "Or", "Xor")},
}


@lowering(*_UNARY, unless=[limits.SMALL_INTEGERS, limits.HALVES])
def unary(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    if kind(node) == "Erf" and dtype(x).name == "float64":  # that kernel overflows to NaN
        return tf.math.erf(tf.clip_by_value(g[x], -8, 8))
    return operator.attrgetter(_UNARY[kind(node)])(tf)(g[x])


@lowering("Identity", "Dropout", reads=["seed"])
def identity(g: Graph, node: ir.Node, x: ir.Value, ratio: ir.Value | None = None) -> Tensor:
    return g[x]


@lowering(
    *BINARY,
    unless=[limits.VARIADIC, limits.MIXED_DTYPES, limits.SMALL_INTEGERS, limits.NEGATIVE_POWERS],
)
def binary(g: Graph, node: ir.Node, *inputs: ir.Value) -> Tensor:
    name = "truncatediv" if kind(node) == "Div" and not is_float(inputs[0]) else BINARY[kind(node)]
    name = "math.divide_no_nan" if is_rounded_quotient(node) else name
    return operator.attrgetter(name)(tf)(*(g[x] for x in inputs))


@lowering("Mod", unless=[limits.SMALL_INTEGERS, limits.HALVES])
def modulo(g: Graph, node: ir.Node, a: ir.Value, b: ir.Value, *, fmod: int) -> Tensor:
    return (tf.truncatemod if fmod else tf.math.floormod)(g[a], g[b])


@lowering("BitShift")
def shift(g: Graph, node: ir.Node, a: ir.Value, b: ir.Value, *, direction: str) -> Tensor:
    """A shift by a negative amount, or by the width or more, moves every bit out."""
    shifted = (tf.bitwise.left_shift if direction == "LEFT" else tf.bitwise.right_shift)(g[a], g[b])
    amount, rest = tf.cast(g[b], tf.int64), tf.zeros_like(g[a])
    if direction == "RIGHT" and dtypes.is_signed(dtype(a)):
        rest = tf.cast(-tf.cast(g[a] < 0, tf.int32), dtype(a))
    return tf.where((amount >= 0) & (amount < 8 * dtype(a).itemsize), shifted, rest)


@lowering("Where")
def where(g: Graph, node: ir.Node, condition: ir.Value, a: ir.Value, b: ir.Value) -> Tensor:
    return tf.where(g[condition], g[a], g[b])


@lowering("Clip", unless=[limits.UNUSUAL_BOUNDS, limits.SMALL_INTEGERS])
def clip(g: Graph, node: ir.Node, x: ir.Value, low: ir.Value, high: ir.Value) -> Tensor:
    bounds = scalar(low), scalar(high)
    return tf.nn.relu6(g[x]) if bounds == (0, 6) else tf.clip_by_value(g[x], *bounds)


@lowering("Cast", reads=["to", "saturate", "round_mode"])
def cast(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    return tf.cast(g[x], dtype(node.outputs[0]))


@lowering("LeakyRelu")
def leaky_relu(g: Graph, node: ir.Node, x: ir.Value, *, alpha: float) -> Tensor:
    if 0 <= alpha <= 1:
        return tf.nn.leaky_relu(g[x], alpha)
    return tf.where(g[x] < 0, g[x] * alpha, g[x])


@lowering("HardSwish", unless=[limits.SCALED_AFTERWARDS, limits.HALVES])
def hard_swish(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    return g[x] * tf.nn.relu6(g[x] + 3) * (1 / 6)


@lowering("Softmax", unless=[limits.HALVES, limits.MASKED_ROWS])
@lowering("LogSoftmax", unless=[limits.HALVES])
def softmax(g: Graph, node: ir.Node, x: ir.Value, *, axis: int) -> Tensor:
    """Along any axis but the last, TensorFlow's own would transpose twice."""
    if axis % len(g[x].shape) == len(g[x].shape) - 1:
        return (tf.nn.softmax if kind(node) == "Softmax" else tf.nn.log_softmax)(g[x])
    shifted = g[x] - tf.reduce_max(g[x], axis, keepdims=True)
    powers = tf.exp(shifted)
    total = tf.reduce_sum(powers, axis, keepdims=True)
    return powers / total if kind(node) == "Softmax" else shifted - tf.math.log(total)


@lowering("RandomUniformLike", reads=["dtype", "seed"])
def uniform(g: Graph, node: ir.Node, x: ir.Value, *, low: float, high: float) -> Tensor:
    return tf.random.uniform(g.shape(x), low, high, dtype(node.outputs[0]))


@lowering("RandomNormalLike", reads=["dtype", "seed"])
def normal(g: Graph, node: ir.Node, x: ir.Value, *, mean: float, scale: float) -> Tensor:
    return tf.random.normal(g.shape(x), mean, scale, dtype(node.outputs[0]))
