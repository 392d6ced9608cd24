"""Arithmetic, logic and activations."""

from __future__ import annotations

import onnx_ir as ir

from irconv.backends.keras.printer import Printer, dtype_name, lowering
from irconv.backends.printer.calls import Call, call, number, tuple_of, unless
from irconv.core import dtypes, provenance
from irconv.core.graph import (
    array,
    dtype,
    is_constant,
    is_float,
    is_rounded_quotient,
    kind,
    rank,
    scalar,
)
from irconv.core.indices import is_nonnegative
from irconv.core.kinks import Kink
from irconv.core.ops import limits
from irconv.core.ops.operators import QUANTISE, SILU
from irconv.core.ops.support import limit

_SAME_NAME = """
    Abs Ceil Cos Cosh Erf Exp Floor IsInf IsNaN Log Reciprocal Round Sign Sin Sinh Sqrt Tan
"""
_FUNCTIONS = {name: name.lower() for name in _SAME_NAME.split()}
_FUNCTIONS |= {f"A{name}": f"arc{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")}
_FUNCTIONS |= {"BitwiseNot": "bitwise_not", "Neg": "negative", "Not": "logical_not"}
_RAISED = {"irconv.Atan2": "arctan2", "irconv.Expm1": "expm1", "irconv.Log1p": "log1p"}
ACTIVATIONS = {
    name: name.lower() for name in ("Mish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")
}
ACTIVATIONS |= {"HardSwish": "hard_swish", SILU: "silu"}
_BINARY = {
    **{"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide", "Pow": "power"},
    **{"Equal": "equal", "Greater": "greater", "GreaterOrEqual": "greater_equal"},
    **{"Less": "less", "LessOrEqual": "less_equal", "Max": "maximum", "Min": "minimum"},
    **{name: f"logical_{name.lower()}" for name in ("And", "Or", "Xor")},
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor")},
}
_OPERATORS = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "Pow": "**"}
_OPERATORS |= {"Greater": ">", "Less": "<"}


@lowering(*_FUNCTIONS, unless=[limits.SMALL_INTEGERS])
def function(p: Printer, node: ir.Node, x: ir.Value) -> str:
    if kind(node) == "Erf" and dtype(x).name == "float64":  # TensorFlow's overflows to NaN
        return f"ops.erf(ops.clip({p[x]}, -8, 8))"
    return f"ops.{_FUNCTIONS[kind(node)]}({p[x]})"


@lowering(*_RAISED)
def raised_function(p: Printer, node: ir.Node, *inputs: ir.Value) -> str:
    codes = [p[x] for x in inputs]
    if kind(node) == "irconv.Atan2" and provenance.kink(node):  # TensorFlow gives NaN at the origin
        at_origin = p.let(f"ops.logical_and(ops.equal({codes[0]}, 0), ops.equal({codes[1]}, 0))")
        codes = [f"ops.where({at_origin}, ops.stop_gradient({x}), {x})" for x in codes]
    return call(f"ops.{_RAISED[kind(node)]}", *codes)


@lowering("Identity")
def identity(p: Printer, node: ir.Node, x: ir.Value) -> str:
    return p[x]


@lowering(*(name for name in ACTIVATIONS if name not in ("HardSwish", "Relu")))
@lowering("Relu", unless=[limits.ROOT_AFTERWARDS])
@lowering("HardSwish", unless=[limits.SCALED_AFTERWARDS])
def activation(p: Printer, node: ir.Node, x: ir.Value) -> str:
    if not is_float(x):
        return f"ops.maximum({p[x]}, 0)"
    if kind(node) == "Relu":
        return p.layer(x, "ReLU")
    return p.layer(x, "Activation", repr(ACTIVATIONS[kind(node)]))


@lowering(
    *_BINARY,
    unless=[
        limits.VARIADIC,
        limits.MIXED_DTYPES,
        limits.SMALL_INTEGERS,
        limits.NEGATIVE_POWERS,
        limits.SHARED_TIES,
        limits.ZERO_TO_ZERO,
    ],
)
def binary(p: Printer, node: ir.Node, *inputs: ir.Value) -> str:
    left, right = p.operands(*inputs)
    if kind(node) == "Div" and not is_float(inputs[0]):  # ONNX truncates
        if all(map(is_nonnegative, inputs)):
            return f"ops.floor_divide({left}, {right})"
        return f"ops.floor_divide(ops.subtract({left}, ops.fmod({left}, {right})), {right})"
    if is_rounded_quotient(node):
        return f"ops.divide_no_nan({left}, {right})"
    is_numpy = isinstance(left, Call) and left.function.startswith("np.array")
    if kind(node) in _OPERATORS and not is_numpy:
        return f"{left} {_OPERATORS[kind(node)]} {right}"
    return f"ops.{_BINARY[kind(node)]}({left}, {right})"


@lowering("Mod", unless=[limits.SMALL_INTEGERS, limits.HALVES, limits.SLOPE_AT_ZERO])
def modulo(p: Printer, node: ir.Node, a: ir.Value, b: ir.Value, *, fmod: int) -> str:
    return call("ops.fmod" if fmod else "ops.mod", *p.operands(a, b))


@lowering("BitShift")
def shift(p: Printer, node: ir.Node, a: ir.Value, b: ir.Value, *, direction: str) -> str:
    """A shift by a negative amount, or by the width or more, moves every bit out."""
    bits, number = 8 * dtype(a).itemsize, f"ops.cast({p[b]}, 'int64')"
    shifted = call(f"ops.{direction.lower()}_shift", p[a], p[b])
    if p.is_never_negative(b) and array(b).max(initial=0) < bits:
        return shifted
    rest = f"ops.zeros_like({p[a]})"
    if direction == "RIGHT" and dtypes.is_signed(dtype(a)):
        rest = f"ops.cast(-ops.cast({p[a]} < 0, 'int32'), {dtype_name(a)})"
    return call("ops.where", f"ops.logical_and({number} >= 0, {number} < {bits})", shifted, rest)


@lowering("Where")
def where(p: Printer, node: ir.Node, condition: ir.Value, a: ir.Value, b: ir.Value) -> str:
    codes = p.operands(condition, a, b)
    if is_constant(condition):
        codes[0] = p[condition]
    are_numbers = all(map(p.is_number, (a, b))) and codes[1:] == [p.number(a), p.number(b)]
    if are_numbers and dtype_name(a) == "'int64'":
        if max(abs(scalar(a)), abs(scalar(b))) < 2**31:  # Keras takes two numbers for int32
            return f"ops.cast({call('ops.where', *codes)}, 'int64')"
        codes[1:] = p[a], p[b]
    return call("ops.where", *codes)


@limit("bounds that stop the gradient")
def _FLAT_BOUNDS(node: ir.Node) -> bool:
    return provenance.kink(node) is Kink.FLAT and not limits.is_relu6(node)


@lowering("Clip", unless=[limits.UNUSUAL_BOUNDS, limits.INTEGERS, _FLAT_BOUNDS])
def clip(p: Printer, node: ir.Node, x: ir.Value, low: ir.Value, high: ir.Value) -> str:
    is_relu = scalar(low) == 0 and 0 < scalar(high) < float("inf")
    if is_relu and provenance.kink(node) is not Kink.FIRST:
        return p.layer(x, "ReLU", p.number(high))
    return call("ops.clip", p[x], p.number(low), p.number(high))


@lowering("Cast", reads=["to", "saturate", "round_mode"])
def cast(p: Printer, node: ir.Node, x: ir.Value) -> str:
    return f"ops.cast({p[x]}, {dtype_name(node.outputs[0])})"


@lowering(QUANTISE)
def quantise(
    p: Printer, node: ir.Node, x: ir.Value, *, scale: float, zero: int, low: int, high: int
) -> str:
    bounds = {"low": unless(low, 0), "high": unless(high, 255)}
    return call(p.helper("quantize"), p[x], number(scale), zero, **bounds)


@lowering("DynamicQuantizeLinear", outputs=3)
def quantise_dynamically(p: Printer, node: ir.Node, x: ir.Value) -> None:
    p.bind(node.outputs, call(p.helper("quantize_dynamic"), p[x]))


@lowering("LeakyRelu")
def leaky_relu(p: Printer, node: ir.Node, x: ir.Value, *, alpha: float) -> str:
    if 0 <= alpha <= 1:
        return p.layer(x, "LeakyReLU", number(alpha))
    return f"ops.where({p[x]} > 0, {p[x]}, {p[x]} * {number(alpha)})"


@lowering("Elu")
def elu(p: Printer, node: ir.Node, x: ir.Value, *, alpha: float) -> str:
    return p.layer(x, "ELU", unless(number(alpha), 1.0))


@lowering("Selu")
def selu(p: Printer, node: ir.Node, x: ir.Value) -> str:
    return p.layer(x, "Activation", "'selu'")


@lowering("Gelu")
def gelu(p: Printer, node: ir.Node, x: ir.Value, *, approximate: str) -> str:
    if approximate == "tanh":
        return f"ops.gelu({p[x]}, approximate=True)"
    return p.layer(x, "Activation", "'gelu'")


@lowering("HardSigmoid", unless=[limits.UNUSUAL_SLOPE], reads=["alpha", "beta"])
def hard_sigmoid(p: Printer, node: ir.Node, x: ir.Value) -> str:
    return p.layer(x, "Activation", "'hard_sigmoid'")


@lowering("Softmax", unless=[limits.HALVES, limits.MASKED_ROWS])
@lowering("LogSoftmax", unless=[limits.HALVES])
def softmax(p: Printer, node: ir.Node, x: ir.Value, *, axis: int) -> str:
    name = "ops.softmax" if kind(node) == "Softmax" else "ops.log_softmax"
    return call(name, p[x], axis=unless(-1 if axis == rank(x) - 1 else axis, -1))


def _random(p: Printer, node: ir.Node, x: ir.Value, name: str, *parameters: float) -> None:
    shape = tuple_of(p.size(x, axis) for axis in range(rank(x)))
    element = dtype_name(node.outputs[0])
    drawn = call(
        f"keras.random.{name}", shape, *map(number, parameters), dtype=element, seed="self.seeds"
    )
    p.compute(node.outputs, drawn, is_random=True)


@lowering("RandomUniformLike", reads=["dtype", "seed"])
def uniform(p: Printer, node: ir.Node, x: ir.Value, *, low: float, high: float) -> None:
    _random(p, node, x, "uniform", low, high)


@lowering("RandomNormalLike", reads=["dtype", "seed"])
def normal(p: Printer, node: ir.Node, x: ir.Value, *, mean: float, scale: float) -> None:
    _random(p, node, x, "normal", mean, scale)
