"""Arithmetic, activations and reductions."""

from __future__ import annotations

import onnx_ir as ir

from irconv import backend as b
from irconv.backend import call, limits, number

from .printer import Printer, lowering

_SAME_NAME = "Abs Ceil Cos Erf Exp Floor Log Reciprocal Relu Sigmoid Sign Sin Softsign Sqrt Tanh"
_FUNCTIONS = {name: f"F.{name.lower()}({{}})" for name in _SAME_NAME.split()} | {
    "Gelu": "F.LeakyReLU({}, act_type='gelu')",
    "Softplus": "F.Activation({}, act_type='softrelu')",
}
_SYMBOLS = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "Mod": "%", "Pow": "**"}
_NAMES = {"Pow": "power", "Max": "maximum", "Min": "minimum"}
_REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")
_NOT_FLOAT = b.Limit("integers", limits.INTEGERS.applies)  # widening would not help


@lowering(*_FUNCTIONS, unless=[_NOT_FLOAT])
def function(p: Printer, node: ir.Node, x: ir.Value) -> str:
    return _FUNCTIONS[b.kind(node)].format(p[x])


@lowering("Identity")
def identity(p: Printer, node: ir.Node, x: ir.Value) -> str:
    """Copy a stored tensor, so that the caller cannot change the model through an output."""
    return f"F.identity({p[x]})" if b.is_constant(x) else p[x]


@lowering("Neg")
def negation(p: Printer, node: ir.Node, x: ir.Value) -> str:
    return f"-{p[x]}"


@lowering("Cast", reads=["to", "saturate", "round_mode"])
def cast(p: Printer, node: ir.Node, x: ir.Value) -> str:
    return f"{p[x]}.astype({b.dtype(node.outputs[0]).name!r})"


@lowering("Add", "Sub", "Mul", "Div", unless=[limits.SMALL_INTEGERS])
@lowering("Mod", unless=[limits.SMALL_INTEGERS, limits.WIDE_REMAINDERS])
@lowering("Pow", unless=[limits.MIXED_DTYPES, _NOT_FLOAT])
@lowering("Max", "Min", unless=[limits.VARIADIC, limits.SMALL_INTEGERS])
def binary(p: Printer, node: ir.Node, *pair: ir.Value) -> str:
    """In a hybridized model, only the `broadcast_*` functions broadcast."""
    name, (left, right) = _NAMES.get(b.kind(node), b.kind(node).lower()), p.operands(*pair)
    has_literal = any(p.is_number(x) and b.rank(x) <= b.rank(y) for x, y in (pair, pair[::-1]))
    if b.dims(pair[0]) != b.dims(pair[1]) and not has_literal:
        return call(f"F.broadcast_{name}", left, right)
    symbol = _SYMBOLS.get(b.kind(node))
    return f"{left} {symbol} {right}" if symbol else call(f"F.{name}", left, right)


@lowering("Clip", unless=[limits.UNUSUAL_BOUNDS, _NOT_FLOAT])
def clip(p: Printer, node: ir.Node, x: ir.Value, low: ir.Value, high: ir.Value) -> str:
    return call("F.clip", p[x], p.number(low), p.number(high))


@lowering("LeakyRelu", "Elu")
def leaky_relu(p: Printer, node: ir.Node, x: ir.Value, *, alpha: float) -> str:
    form = "'elu'" if b.kind(node) == "Elu" else None
    return call("F.LeakyReLU", p[x], act_type=form, slope=number(alpha))


@lowering("HardSigmoid")
def hard_sigmoid(p: Printer, node: ir.Node, x: ir.Value, *, alpha: float, beta: float) -> str:
    return call("F.hard_sigmoid", p[x], alpha=number(alpha), beta=number(beta))


@lowering("Softmax", "LogSoftmax")
def softmax(p: Printer, node: ir.Node, x: ir.Value, *, axis: int) -> str:
    return call("F.softmax" if b.kind(node) == "Softmax" else "F.log_softmax", p[x], axis=axis)


@lowering(*_REDUCTIONS, unless=[limits.COMPUTED_AXES, _NOT_FLOAT], reads=["noop_with_empty_axes"])
def reduce(p: Printer, node: ir.Node, x: ir.Value, *axes: ir.Value, keepdims: int) -> str:
    if not (reduced := b.reduced_axes(node)):
        return p[x]
    name, keep = b.kind(node).removeprefix("Reduce").lower(), b.unless(bool(keepdims), False)
    return call(f"F.{name}", p[x], axis=b.one_or_all(reduced), keepdims=keep)


@lowering("ArgMax", "ArgMin", unless=[_NOT_FLOAT])
def arg_extreme(p: Printer, node: ir.Node, x: ir.Value, *, axis: int, keepdims: int) -> str:
    if not isinstance(size := b.dims(x)[axis], int) or size > 2**24:  # argmax gives float32
        order = b.unless(b.kind(node) == "ArgMin", False)
        code = call("F.topk", p[x], axis=axis % b.rank(x), is_ascend=order, dtype="'int64'")
        return code if keepdims or b.rank(x) == 1 else f"{code}.squeeze(axis={axis})"
    keep = b.unless(bool(keepdims), False)
    return call(f"F.{b.kind(node).lower()}", p[x], axis=axis, keepdims=keep) + ".astype('int64')"


@b.limit("vectors, or batches that broadcast")
def _UNLIKE_BATCHES(node: ir.Node) -> bool:
    left, right = b.dims(b.required(node)), b.dims(b.required(node, 1))
    return min(len(left), len(right)) < 2 or (len(right) > 2 and left[:-2] != right[:-2])


@lowering("MatMul", unless=[_UNLIKE_BATCHES, _NOT_FLOAT])
def matmul(p: Printer, node: ir.Node, left: ir.Value, right: ir.Value) -> str:
    return call("F.dot" if b.rank(right) == 2 else "F.batch_dot", p[left], p[right])
