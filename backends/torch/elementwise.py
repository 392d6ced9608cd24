"""Arithmetic, logic and activations."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.backends.printer.calls import call, number, unless
from irconv.backends.torch import precision
from irconv.backends.torch.constants import torch_dtype
from irconv.backends.torch.printer import Printer, lowering
from irconv.core import dtypes, provenance
from irconv.core.graph import (
    dims,
    dtype,
    is_constant,
    is_float,
    kind,
    made_by,
    made_only_for,
    rank,
    required,
    scalar,
)
from irconv.core.indices import is_nonnegative
from irconv.core.kinks import Kink
from irconv.core.ops import limits
from irconv.core.ops.formulas import FORMULAS
from irconv.core.ops.operators import ATTENTION, LINEAR, QUANTISE, SILU

_SAME_NAME = """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor IsNaN Log Reciprocal Round
    Sigmoid Sign Sin Sinh Sqrt Tan Tanh
"""
_FUNCTIONS = {name: f"torch.{name.lower()}" for name in _SAME_NAME.split()} | {
    name: f"F.{name.lower().removeprefix('irconv.')}"
    for name in ("HardSwish", "Mish", "Relu", "Softplus", "Softsign", SILU)
}
_OPERATORS = {
    **{"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "Pow": "**"},
    **{"Equal": "==", "Greater": ">", "GreaterOrEqual": ">=", "Less": "<", "LessOrEqual": "<="},
    **{"And": "&", "Or": "|", "Xor": "^", "BitwiseAnd": "&", "BitwiseOr": "|", "BitwiseXor": "^"},
}
_CASTS = {"float32": "float", "int32": "int", "int64": "long"}  # TorchScript has no `bool()`


def _in_place(p: Printer, x: ir.Value) -> object:
    """The `inplace` argument: true for a fresh tensor that no node or gradient reads again.

    A trainable model never works in place, because backward hooks forbid it.
    """
    if p.context.is_trainable:
        return None
    maker = made_only_for(x, "Add", "BatchNormalization", "Conv", "ConvTranspose", LINEAR)
    return unless(maker is not None and p.prints(maker) and is_float(x), False)


@lowering(*_FUNCTIONS)
def function(p: Printer, node: ir.Node, x: ir.Value) -> str:
    in_place = _in_place(p, x) if kind(node) in ("HardSwish", "Relu", SILU) else None
    return call(_FUNCTIONS[kind(node)], p[x], inplace=in_place)


@lowering(*FORMULAS)
def raised_function(p: Printer, node: ir.Node, *inputs: ir.Value) -> str:
    name = node.op_type.lower()
    function = "F.logsigmoid" if name == "logsigmoid" else f"torch.{name}"
    return call(function, *(p[x] for x in inputs))


@lowering("Identity")
def identity(p: Printer, node: ir.Node, x: ir.Value) -> str:
    """Copy a stored tensor, so that the caller cannot change the model through an output."""
    return f"{p[x]}.clone()" if is_constant(x) else p[x]


@lowering("Neg", "Not", "BitwiseNot")
def negation(p: Printer, node: ir.Node, x: ir.Value) -> str:
    return f"{'-' if kind(node) == 'Neg' else '~'}{p[x]}"


@lowering("IsInf")
def is_infinite(p: Printer, node: ir.Node, x: ir.Value) -> str:
    return f"torch.isinf({p[x]})"


def _is_shortcut(x: ir.Value) -> bool:
    """Whether a layer makes it from a tensor that the main path reads too."""
    maker = made_by(x, "Conv")
    return maker is not None and len(required(maker).consumers()) > 1


@lowering(*_OPERATORS, unless=[limits.MIXED_DTYPES, limits.NEGATIVE_POWERS])
def operator(p: Printer, node: ir.Node, a: ir.Value, b: ir.Value) -> str:
    if kind(node) == "Div" and not is_float(a):
        if is_nonnegative(a) and is_nonnegative(b):
            return f"{p[a]} // {p.operands(a, b)[1]}"
        return f"torch.div({p[a]}, {p.operands(a, b)[1]}, rounding_mode='trunc')"
    if kind(node) == "Add" and dims(a) == dims(b) and not (is_constant(a) or is_constant(b)):
        for fresh, shortcut in sorted([(a, b), (b, a)], key=lambda pair: _is_shortcut(pair[0])):
            if made_by(fresh, "BatchNormalization", "Conv") and _in_place(p, fresh):
                return f"{p[fresh]}.add_({p[shortcut]})"
    is_size = p.is_sizes(b) and not is_constant(b) and set(dims(b)) <= {1}
    if is_size and dtypes.is_signed(dtype(a)) and rank(b) <= rank(a):
        return f"{p[a]} {_OPERATORS[kind(node)]} {p.sizes(b)[0]}"
    left, right = (p[a], p[b]) if dtypes.is_bool(dtype(a)) else p.operands(a, b)
    if kind(node) == "Pow" and right in ("(2.0)", "(3.0)"):
        right = right[1]
    if kind(node) == "Div" and scalar(a) != 1:
        left = p[a]  # PyTorch multiplies a number by the reciprocal, so 41 / 41 is below 1
    return f"{left} {_OPERATORS[kind(node)]} {right}"


@lowering("Mod")
def modulo(p: Printer, node: ir.Node, a: ir.Value, b: ir.Value, *, fmod: int) -> str:
    return f"torch.{'fmod' if fmod else 'remainder'}({p[a]}, {p.operands(a, b)[1]})"


@lowering("BitShift")
def shift(p: Printer, node: ir.Node, a: ir.Value, b: ir.Value, *, direction: str) -> str:
    return f"{p[a]} {'<<' if direction == 'LEFT' else '>>'} {p[b]}"


@lowering("Min", "Max", unless=[limits.VARIADIC])
def extreme(p: Printer, node: ir.Node, *inputs: ir.Value) -> str:
    """At a tie, `clamp` sends the whole gradient to its tensor, while `maximum` splits it."""
    kink, side = provenance.kink(node), "max" if kind(node) == "Min" else "min"
    x, bound = inputs if kink else sorted(inputs, key=p.is_number)
    if kink is not Kink.SHARED and p.is_number(bound) and rank(bound) <= rank(x):
        return f"{p[x]}.clamp({side}={p.number(bound)})"
    if kink is Kink.FIRST:
        return f"{p[x]}.clamp({side}={p[bound]})"
    return f"torch.{kind(node).lower()}imum({p[x]}, {p[bound]})"


@lowering("Where")
def where(p: Printer, node: ir.Node, condition: ir.Value, a: ir.Value, b: ir.Value) -> str:
    only_masks = all(kind(reader) == ATTENTION for reader in node.outputs[0].consumers())
    if (
        (only_masks or precision.is_finite_mask(node.outputs[0]))
        and all(p.is_number(x) and not rank(x) for x in (a, b))
        and dtype(a) == np.float32
    ):
        return call("torch.where", p[condition], p.number(a), p.number(b))  # its readers cast it
    codes = p.operands(a, b)
    for index, (fill, x) in enumerate([(a, b), (b, a)]):
        if precision.is_lowest(fill) and not is_constant(x) and rank(fill) <= rank(x):
            # The lowest number of any dtype. TorchScript has no torch.finfo.
            codes[index] = f"{p[x]}.new_full((), float('-inf')).nan_to_num()"
    return call("torch.where", p[condition], *codes)


@lowering("Clip")
def clip(
    p: Printer,
    node: ir.Node,
    x: ir.Value,
    low: ir.Value | None = None,
    high: ir.Value | None = None,
) -> str:
    bounds = {name: bound for name, bound in (("min", low), ("max", high)) if bound is not None}
    are_numbers = all(map(p.is_number, bounds.values()))
    if are_numbers and limits.is_relu6(node) and is_float(x):
        return call("F.relu6", p[x], inplace=_in_place(p, x))
    if are_numbers and low and high and provenance.kink(node) is Kink.FLAT:
        return call("F.hardtanh", p[x], p.number(low), p.number(high))
    if are_numbers and high and provenance.kink(node) is Kink.FLAT_BELOW:
        return f"F.relu({p[x]}).clamp(max={p.number(high)})"
    code = p.number if are_numbers else p.__getitem__
    return (
        call(f"{p[x]}.clamp", **{name: code(v) for name, v in bounds.items()}) if bounds else p[x]
    )


@lowering("Cast", reads=["to", "saturate", "round_mode"])
def cast(p: Printer, node: ir.Node, x: ir.Value) -> str:
    method = _CASTS.get(dtype(y := node.outputs[0]).name)
    return f"{p[x]}.{method}()" if method else f"{p[x]}.to({torch_dtype(y)})"


@lowering(QUANTISE)
def quantise(
    p: Printer, node: ir.Node, x: ir.Value, *, scale: float, zero: int, low: int, high: int
) -> str:
    bounds = {"low": unless(low, 0), "high": unless(high, 255)}
    return call(p.snippet("quantize"), p[x], number(scale), zero, **bounds)


@lowering("DynamicQuantizeLinear", outputs=3)
def quantise_dynamically(p: Printer, node: ir.Node, x: ir.Value) -> None:
    p.bind(node.outputs, call(p.snippet("quantize_dynamic"), p[x]))


@lowering("LeakyRelu")
def leaky_relu(p: Printer, node: ir.Node, x: ir.Value, *, alpha: float) -> str:
    return call("F.leaky_relu", p[x], unless(number(alpha), 0.01))


@lowering("Elu", "Celu")
def elu(p: Printer, node: ir.Node, x: ir.Value, *, alpha: float) -> str:
    return call(f"F.{kind(node).lower()}", p[x], unless(number(alpha), 1.0))


@lowering("Selu")
def selu(p: Printer, node: ir.Node, x: ir.Value) -> str:
    return f"F.selu({p[x]})"


@lowering("Gelu")
def gelu(p: Printer, node: ir.Node, x: ir.Value, *, approximate: str) -> str:
    how = "'tanh'" if approximate == "tanh" else "'none'"
    return call("F.gelu", p[x], approximate=unless(how, "'none'"))


@lowering("HardSigmoid", unless=[limits.UNUSUAL_SLOPE], reads=["alpha", "beta"])
def hard_sigmoid(p: Printer, node: ir.Node, x: ir.Value) -> str:
    return f"F.hardsigmoid({p[x]})"


@lowering("Softmax")
@lowering("LogSoftmax", unless=[limits.HALVES])  # it loses small values in float16
def softmax(p: Printer, node: ir.Node, x: ir.Value, *, axis: int) -> str:
    return f"F.{'softmax' if kind(node) == 'Softmax' else 'log_softmax'}({p[x]}, dim={axis})"


@lowering("RandomUniformLike", reads=["dtype", "seed"])
def uniform(p: Printer, node: ir.Node, x: ir.Value, *, low: float, high: float) -> str:
    element = unless(torch_dtype(node.outputs[0]), torch_dtype(x))
    code: str = call("torch.rand_like", p[x], dtype=element)
    if high - low != 1:
        code += f" * {number(high - low)}"
    return f"{code} + {number(low)}" if low else code


@lowering("RandomNormalLike", reads=["dtype", "seed"])
def normal(p: Printer, node: ir.Node, x: ir.Value, *, mean: float, scale: float) -> str:
    element = unless(torch_dtype(node.outputs[0]), torch_dtype(x))
    code: str = call("torch.randn_like", p[x], dtype=element)
    if scale != 1:
        code += f" * {number(scale)}"
    return f"{code} + {number(mean)}" if mean else code
