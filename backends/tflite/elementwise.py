"""Arithmetic, logic, casts and activations."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from irconv.backends.tflite import integers
from irconv.backends.tflite.graph import Graph, computed_in, lowering
from irconv.backends.tflite.program import Tensor
from irconv.core.graph import dtype, is_float, kind, made_by, rank, required, scalar
from irconv.core.ops import limits
from irconv.core.ops.support import Limit

FLOATS_ONLY = limits.DOUBLES, limits.INTEGERS
NUMBERS = limits.DOUBLES, limits.SMALL_INTEGERS

_UNARY = {name: name.upper() for name in ["Ceil", "Cos", "Floor", "Log", "Round", "Sin", "Sqrt"]}
_UNARY |= {"Tanh": "TANH", "Sigmoid": "LOGISTIC", "HardSwish": "HARD_SWISH"}
BINARY = {
    **{"Add": "ADD", "Sub": "SUB", "Mul": "MUL", "Max": "MAXIMUM", "Min": "MINIMUM"},
    **{"Equal": "EQUAL", "Greater": "GREATER", "GreaterOrEqual": "GREATER_EQUAL"},
    **{"Less": "LESS", "LessOrEqual": "LESS_EQUAL"},
    **{"And": "LOGICAL_AND", "Or": "LOGICAL_OR", "Xor": "NOT_EQUAL"},
}
_CLIPS = {(0, math.inf): "RELU", (0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}


@lowering("Identity", "Dropout", reads=["seed"])
def identity(g: Graph, node: ir.Node, x: ir.Value, ratio: ir.Value | None = None) -> Tensor:
    return g[x]


@lowering(*_UNARY, unless=FLOATS_ONLY)
def unary(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    return g.elementwise(_UNARY[kind(node)], g[x])


@lowering("Exp", unless=FLOATS_ONLY)
def exp(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    """XNNPACK gives 0 for NaN, which is what a fully masked row's LogSoftmax holds."""
    y = g.EXP(g[x])
    return g.SELECT_V2(g.EQUAL(g[x], g[x]), y, g[x]) if made_by(x, "LogSoftmax") else y


@lowering("Neg", unless=NUMBERS)
def negative(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    return g.NEG(g[x])


@lowering("Abs", unless=NUMBERS)
def absolute(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    return g.ABS(g[x]) if is_float(x) else g.MAXIMUM(g[x], g.NEG(g[x]))


@lowering("Sign", unless=[limits.SMALL_INTEGERS])
def sign(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    return g.SIGN(g[x]) if is_float(x) else g.MAXIMUM(g.MINIMUM(g[x], 1), -1)


@lowering("Reciprocal", unless=FLOATS_ONLY)
def reciprocal(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    return g.DIV(1, g[x])


@lowering("Not")
def logical_not(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    return g.LOGICAL_NOT(g[x])


@lowering("IsNaN", unless=[limits.DOUBLES])
def is_nan(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    return g.NOT_EQUAL(g[x], g[x])


@lowering("IsInf", unless=[limits.DOUBLES])
def is_infinite(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    return g.EQUAL(g.ABS(g[x]), math.inf)


@lowering(*BINARY, unless=[limits.VARIADIC, *NUMBERS])
def binary(g: Graph, node: ir.Node, *inputs: ir.Value) -> Tensor:
    return g.elementwise(BINARY[kind(node)], *(g[x] for x in inputs))


@lowering("Div", unless=NUMBERS)
def divide(g: Graph, node: ir.Node, a: ir.Value, b: ir.Value) -> Tensor:
    return g.DIV(g[a], g[b]) if is_float(a) else integers.quotient(g, g[a], g[b])


@lowering("Mod", unless=NUMBERS)
def modulo(g: Graph, node: ir.Node, a: ir.Value, b: ir.Value, *, fmod: int) -> Tensor:
    if not fmod:
        return g.FLOOR_MOD(g[a], g[b])
    if not is_float(a):
        return integers.remainder(g, g[a], g[b])
    rest = g.FLOOR_MOD(g.ABS(g[a]), g.ABS(g[b]))
    return g.SELECT_V2(g.LESS(g[a], 0), g.NEG(rest), rest)


@lowering("Pow", unless=[limits.MIXED_DTYPES, *NUMBERS, limits.NEGATIVE_POWERS])
def power(g: Graph, node: ir.Node, x: ir.Value, exponent: ir.Value) -> Tensor:
    """XNNPACK has no POW, so the usual exponents avoid it. Its RSQRT gives NaN at 0."""
    known = scalar(exponent) if rank(exponent) <= rank(x) else None
    if known in (2, 3):
        square = g.MUL(g[x], g[x])
        return square if known == 2 else g.MUL(square, g[x])
    if not is_float(x):
        return integers.power(g, g[x], g[exponent])
    if known in (0.5, -0.5):
        return g.SQRT(g[x]) if known > 0 else g.DIV(1, g.SQRT(g[x]))
    return g.POW(g[x], g[exponent])


@lowering("Where")
def where(g: Graph, node: ir.Node, condition: ir.Value, a: ir.Value, b: ir.Value) -> Tensor:
    return g.SELECT_V2(g[condition], g[a], g[b])


@lowering("Cast", reads=["to", "saturate", "round_mode"])
def cast(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    y = node.outputs[0]
    if dtype(y) == np.bool_ and dtype(x).name in ("float32", "int32", "int64"):
        return g.NOT_EQUAL(g[x], 0)
    return g.cast(g.cast(g[x], dtype(y)), computed_in(y))


@lowering("Relu", unless=NUMBERS)
def relu(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    return g.RELU(g[x]) if is_float(x) else g.MAXIMUM(g[x], 0)


@lowering("Clip", unless=[limits.UNUSUAL_BOUNDS, *NUMBERS])
def clip(g: Graph, node: ir.Node, x: ir.Value, low: ir.Value, high: ir.Value) -> Tensor:
    if is_float(x) and (code := _CLIPS.get((scalar(low), scalar(high)))):
        return g.elementwise(code, g[x])
    return g.MINIMUM(g.MAXIMUM(g[x], scalar(low)), scalar(high))


@lowering("HardSigmoid", unless=FLOATS_ONLY)
def hard_sigmoid(g: Graph, node: ir.Node, x: ir.Value, *, alpha: float, beta: float) -> Tensor:
    """Through RELU6, which the sum before it absorbs."""
    scaled = g[x] if np.float32(alpha) == np.float32(1 / 6) else g.MUL(g[x], 6 * alpha)
    return g.DIV(g.RELU6(g.ADD(scaled, 6 * beta)), 6)


@lowering("LeakyRelu", unless=FLOATS_ONLY)
def leaky_relu(g: Graph, node: ir.Node, x: ir.Value, *, alpha: float) -> Tensor:
    return g.LEAKY_RELU(g[x], alpha=alpha)


@lowering("PRelu", unless=[*FLOATS_ONLY, limits.computed("slopes", 1)])
def prelu(g: Graph, node: ir.Node, x: ir.Value, slope: ir.Value) -> Tensor:
    """Without SELECT_V2, which delegates lack."""
    return g.ADD(g.RELU(g[x]), g.MUL(g.MINIMUM(g[x], 0), g[slope]))


@lowering("Elu", unless=[*FLOATS_ONLY, limits.attribute_outside("alpha", 1.0)])
def elu(g: Graph, node: ir.Node, x: ir.Value) -> Tensor:
    return g.ELU(g[x])


@lowering("Gelu", unless=FLOATS_ONLY)
def gelu(g: Graph, node: ir.Node, x: ir.Value, *, approximate: str) -> Tensor:
    return g.GELU(g[x], approximate=approximate == "tanh")


_DRAWN_DOUBLES = Limit("float64 data", lambda node: dtype(node.outputs[0]) == np.float64)


@lowering("RandomUniformLike", unless=[_DRAWN_DOUBLES], reads=["dtype", "seed"])
def uniform(g: Graph, node: ir.Node, x: ir.Value, *, low: float, high: float) -> Tensor:
    return g.ADD(g.MUL(_drawn(g, node, "RANDOM_UNIFORM"), high - low), low)


@lowering("RandomNormalLike", unless=[_DRAWN_DOUBLES], reads=["dtype", "seed"])
def normal(g: Graph, node: ir.Node, x: ir.Value, *, mean: float, scale: float) -> Tensor:
    return g.ADD(g.MUL(_drawn(g, node, "RANDOM_STANDARD_NORMAL"), scale), mean)


def _drawn(g: Graph, node: ir.Node, code: str) -> Tensor:
    like = g[required(node)]
    return g.op(code, [g.shape(like)], like.shape, np.float32)
