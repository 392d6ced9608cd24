"""Python's arithmetic on free sizes, which a program holds as calls to `operator` and `math`."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from irconv.frontends.pytorch.aten.helpers import always, constant
from irconv.frontends.pytorch.aten.registry import Value, op, translation

_DOUBLE, _INT64 = ir.DataType.DOUBLE, ir.DataType.INT64
_FLOAT_NODES: dict[Any, str] = {
    operator.add: "Add",
    operator.sub: "Sub",
    operator.mul: "Mul",
    operator.truediv: "Div",
    operator.pow: "Pow",
    operator.neg: "Neg",
    torch.sym_max: "Max",
    torch.sym_min: "Min",
    torch._sym_sqrt: "Sqrt",  # type: ignore[attr-defined]
    torch.sym_float: "Identity",
}
_COMPARISONS = {
    **{operator.gt: "Greater", operator.ge: "GreaterOrEqual"},
    **{operator.le: "LessOrEqual", operator.lt: "Less"},
}
_MIRRORED = dict(zip(_COMPARISONS.values(), reversed(_COMPARISONS.values()), strict=True))
_LARGEST_DENOMINATOR = 1024  # of a factor, such as 0.75, that float64 multiplies a size by exactly


def _traced(value: Value) -> Any:
    """The number, SymInt or SymFloat that the value was in the program."""
    if not isinstance(value, ir.Value):
        return value
    node = (value.producer() or value).meta.get("node")
    return None if node is None else node.meta.get("val")


def _is_integer(value: Value) -> bool:
    return value.dtype == _INT64 if isinstance(value, ir.Value) else isinstance(value, int)


def _at_least(value: Value, bound: int) -> bool:
    traced = _traced(value)
    return isinstance(traced, int | torch.SymInt) and always(traced >= bound)


def _float_operation(name: str, *operands: Value) -> Value:
    """The exporter makes each Python float a float32. So remember how to redo it in float64."""
    if name not in ("Div", "Sqrt", "Identity") and all(map(_is_integer, operands)):
        return NotImplemented
    result = getattr(op, name)(*[op.Cast(x, to=ir.DataType.FLOAT) for x in operands])
    result.meta["formula"] = name, operands
    return result


for _target, _name in _FLOAT_NODES.items():
    translation(_target)(functools.partial(_float_operation, _name))


def _comparison(name: str, a: Value, b: Value) -> Value:
    """Python compares `x.item()` with 0.1 in float64, and the float32 for 0.1 is larger."""
    if isinstance(a, float) and isinstance(b, ir.Value):
        return _comparison(_MIRRORED[name], b, a)
    if not isinstance(b, float) or a.dtype != ir.DataType.FLOAT:
        return NotImplemented
    if "formula" in a.meta:
        return getattr(op, name)(_in_float64(a), _in_float64(b))
    if (rounded := float(np.float32(b))) != b:
        above, below = ("GreaterOrEqual", "Less") if rounded > b else ("Greater", "LessOrEqual")
        name = above if name.startswith("Greater") else below
    return getattr(op, name)(a, constant(rounded, ir.DataType.FLOAT))


for _target, _name in _COMPARISONS.items():
    translation(_target)(functools.partial(_comparison, _name))


def _in_float64(value: Value) -> Value:
    if not isinstance(value, ir.Value):
        return constant(float(value), _DOUBLE)
    if "formula" not in value.meta:
        return op.Cast(value, to=_DOUBLE)
    name, operands = value.meta["formula"]
    return getattr(op, name)(*map(_in_float64, operands))


def _fraction(value: Value) -> tuple[Value, Value] | None:
    """The value as integer numerator and positive denominator, if that rounds the same way."""
    name, operands = value.meta.get("formula", (None, ()))
    numbers = [_without_cast(x) for x in operands]
    if name == "Div" and all(map(_is_integer, numbers)) and _at_least(numbers[1], 1):
        return numbers[0], numbers[1]
    if name == "Mul":
        for size, factor in (numbers, numbers[::-1]):
            if _is_integer(size) and isinstance(factor, int | float) and math.isfinite(factor):
                above, below = factor.as_integer_ratio()
                if below <= _LARGEST_DENOMINATOR and above > 0 and _at_least(size, 0):
                    return (size if above == 1 else op.Mul(size, above)), below
    return None


def _without_cast(value: Value) -> Value:
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if isinstance(value, int):
        return value
    name, operands = value.meta.get("formula", (None, ()))
    return operands[0] if name == "Identity" else value


def _rounded(how: str, x: Value) -> Value:
    """Convert a float to an integer. `how` is the ONNX operator that rounds it."""
    if _is_integer(x):
        return op.Identity(x)
    traced = _traced(x)
    is_positive = isinstance(traced, torch.SymFloat) and always(traced >= 0)
    if how != "Round" and is_positive and (fraction := _fraction(x)):
        above, below = fraction
        if how == "Ceil":
            above = op.Add(above, below - 1 if isinstance(below, int) else op.Sub(below, 1))
        return op.Div(above, below)
    return op.Cast(getattr(op, how)(_in_float64(x)), to=_INT64)


translation(math.floor)(functools.partial(_rounded, "Floor"))
translation(math.ceil)(functools.partial(_rounded, "Ceil"))
translation(math.trunc, torch.sym_int)(functools.partial(_rounded, "Identity"))


@translation(round)
def round_to_integer(x: Value, digits: int | None = None) -> Value:
    return _rounded("Round", x) if digits is None else NotImplemented


@translation(operator.floordiv)
def floor_divide(a: Value, b: Value) -> Value:
    """Div rounds toward zero, which is wrong for the common idiom `-(-size // 8)`."""
    if not (_is_integer(a) and _is_integer(b)):
        return op.Cast(op.Floor(op.Div(_in_float64(a), _in_float64(b))), to=ir.DataType.FLOAT)
    if _at_least(a, 0) and _at_least(b, 0):
        return op.Div(a, b)
    return op.Div(op.Sub(a, op.Mod(a, b)), b)
