"""Division, remainders, powers, signs and other elementwise arithmetic."""

from __future__ import annotations

import functools
import math
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from irconv.frontends.pytorch.aten.helpers import constant, floating, promoted
from irconv.frontends.pytorch.aten.registry import (
    Value,
    aten,
    decomposition,
    op,
    prims,
    translation,
)

_BITS_OF_AN_EXPONENT = 6  # any integer but 0, 1 and -1 overflows at a power of 64


def _truncated_quotient(a: Tensor, b: Tensor) -> Tensor:
    """Divide integers. Both `prims.div` and ONNX's Div round toward zero."""
    return prims.div(*torch.broadcast_tensors(a, b)) if a.ndim and b.ndim else prims.div(a, b)


@decomposition(aten.rsub.Scalar)
def subtract_from(x: Tensor, other: Any, alpha: Any = 1) -> Tensor:
    """The exporter cannot promote the integers in `1.0 - mask`."""
    dtype = torch.result_type(x, other)
    return NotImplemented if dtype == x.dtype else torch.rsub(x.to(dtype), other, alpha=alpha)


@decomposition(aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide(first: Tensor, second: Any, *, rounding_mode: str | None) -> Tensor:
    """Integers stay integers: float32 holds only 24 bits of them."""
    if rounding_mode is None:
        return first / second
    if rounding_mode == "floor":
        return torch.floor_divide(*promoted(first, second))
    a, b = promoted(first, second)
    return torch.trunc(a / b) if a.is_floating_point() else _truncated_quotient(a, b)


@decomposition(aten.floor_divide, aten.floor_divide.Scalar)
def floor_divide(first: Tensor, second: Any) -> Tensor:
    """floor(a / b) is one too high where the quotient rounds up to an integer, as 1 / 0.1 does."""
    if not torch.result_type(first, second).is_floating_point:
        if isinstance(second, int) and second > 0:
            a, b = promoted(first, second)
            quotient = _truncated_quotient(a, b)
            return quotient - (quotient * b > a).to(a.dtype)
        is_plain = torch.is_tensor(second) and first.dtype == second.dtype
        return NotImplemented if is_plain else torch.floor_divide(*promoted(first, second))
    if _is_power_of_two(second):
        return torch.floor(first / second)
    a, b = promoted(first, second)
    rest = torch.fmod(a, b)
    if isinstance(second, int | float) and second > 0:
        return torch.round((a - rest) / b) - (rest < 0).to(a.dtype)
    quotient = torch.round((a - rest) / b) - _has_other_sign(rest, b).to(a.dtype)
    return torch.where(b == 0, a / b, quotient)


def _is_power_of_two(number: Any) -> bool:
    return isinstance(number, int | float) and math.frexp(number)[0] == 0.5


def _has_other_sign(rest: Tensor, divisor: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


@decomposition(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(first: Any, second: Any) -> Tensor:
    """a - floor(a / b) * b loses the result where the quotient is large. fmod is exact."""
    if isinstance(second, torch.SymInt):  # onnxscript takes no free size here
        return torch.remainder(*promoted(first, second))
    if not torch.result_type(first, second).is_floating_point or _is_power_of_two(second):
        return NotImplemented
    a, b = promoted(first, second)
    rest = torch.fmod(a, b)
    is_positive = isinstance(second, int | float) and second > 0
    return torch.where(rest < 0 if is_positive else _has_other_sign(rest, b), rest + b, rest)


@decomposition(aten.fmod.Tensor, aten.fmod.Scalar)
def fmod(first: Tensor, second: Any) -> Tensor:
    """onnxruntime takes the `fmod` of integers through float64."""
    if torch.result_type(first, second).is_floating_point:
        return NotImplemented
    a, b = promoted(first, second)
    return a - _truncated_quotient(a, b) * b


@decomposition(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(first: Any, second: Any) -> Tensor:
    """Integer powers by repeated squaring, since onnxruntime takes them through float64."""
    if (dtype := torch.result_type(first, second)).is_floating_point:
        is_widened = torch.is_tensor(first) and first.dtype != dtype  # Pow keeps the base's dtype
        return torch.pow(first.to(dtype), second) if is_widened else NotImplemented
    base, exponent = promoted(first, second)
    if isinstance(second, int):
        factors = []
        for bit in range(second.bit_length()):
            base = base * base if bit else base
            if second >> bit & 1:
                factors.append(base)
        return functools.reduce(torch.mul, factors).clone() if factors else torch.ones_like(base)
    result = torch.where((exponent < 0) & (base.abs() != 1), 0, 1).to(base.dtype)
    result = torch.where((exponent > 0) & (base == 0), 0, result)
    for bit in range(_BITS_OF_AN_EXPONENT):
        result = torch.where(exponent & (1 << bit) != 0, result * base, result)
        base = base * base
    return result


@decomposition(aten.clamp)
def clamp_between_numbers(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """The exporter's type promotion fails on an integer and a float, as in `clamp(0, 4.6)`."""
    if {type(min), type(max)} != {int, float}:
        return NotImplemented
    return torch.clamp(x, float(min), float(max))


@translation(aten.clamp)
def clamp(x: Value, min: Value = None, max: Value = None) -> Value:
    """Clip takes an absent bound for the largest finite number, and so cuts infinities off."""
    if (min is None) == (max is None):
        return NotImplemented
    return clamp_max(x, max) if min is None else clamp_min(x, min)


@translation(aten.clamp_min, aten.clamp_min.Tensor)
def clamp_min(x: Value, low: Value) -> Value:
    """Max keeps an infinity."""
    return op.Max(x, _like(low, x)) if x.dtype.is_floating_point() else NotImplemented


@translation(aten.clamp_max, aten.clamp_max.Tensor)
def clamp_max(x: Value, high: Value) -> Value:
    """Min keeps an infinity."""
    return op.Min(x, _like(high, x)) if x.dtype.is_floating_point() else NotImplemented


def _like(number: Value, x: Value) -> Value:
    is_known = not isinstance(number, ir.Value)
    return constant(float(number), x.dtype) if is_known else op.Cast(number, to=x.dtype)


@decomposition(aten.round.decimals)
def round_decimals(x: Tensor, *, decimals: int) -> Tensor:
    """Scale by a power of ten that is an integer, as PyTorch does."""
    scale = 10.0 ** abs(decimals)
    return torch.round(x / scale) * scale if decimals < 0 else torch.round(x * scale) / scale


@decomposition(aten.floor, aten.ceil, aten.round, aten.trunc)
def whole_number(x: Tensor) -> Tensor:
    """ONNX rounds floats only."""
    return NotImplemented if x.is_floating_point() else x.clone()


@decomposition(aten.signbit)
def signbit(x: Tensor) -> Tensor:
    """The sign of a zero shows in its reciprocal."""
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else x < 0


@decomposition(aten.copysign.Tensor, aten.copysign.Scalar)
def copysign(first: Tensor, second: Any) -> Tensor:
    """The magnitude of the first operand, with the sign of the second."""
    if isinstance(second, int | float):
        return floating(first).abs() * math.copysign(1, second)
    a, b = map(floating, promoted(first, second))
    return torch.where(signbit(b), -a.abs(), a.abs())


@decomposition(aten.heaviside)
def heaviside(x: Tensor, values: Tensor) -> Tensor:
    """NaN gives 0."""
    return torch.where(x == 0, values, (x > 0).to(x.dtype))


@decomposition(aten.fmax)
def fmax(first: Tensor, second: Tensor) -> Tensor:
    """The maximum, where a NaN counts as absent."""
    a, b = promoted(first, second)
    return torch.where((a >= b) | b.isnan(), a, b)


@decomposition(aten.fmin)
def fmin(first: Tensor, second: Tensor) -> Tensor:
    """The minimum, where a NaN counts as absent."""
    a, b = promoted(first, second)
    return torch.where((a <= b) | b.isnan(), a, b)


@decomposition(aten.hypot)
def hypot(first: Tensor, second: Tensor) -> Tensor:
    """Scaled by the longer side, so that no square overflows."""
    a, b = (x.abs() for x in promoted(first, second))
    long, short = torch.maximum(a, b), torch.minimum(a, b)
    ratio = torch.where(long == short, 1, short / long)
    return long * torch.sqrt(1 + ratio * ratio)


@decomposition(aten.ldexp.Tensor)
def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    """x * 2 ** exponent."""
    a, b = promoted(floating(x), exponent)
    return a * torch.exp2(b)


@decomposition(aten.isnan, aten.isinf, aten.isposinf, aten.isneginf)
def is_special(x: Tensor) -> Tensor:
    """ONNX tests floats only."""
    return NotImplemented if x.is_floating_point() else torch.zeros_like(x, dtype=torch.bool)


@decomposition(aten.isfinite)
def isfinite(x: Tensor) -> Tensor:
    """ONNX tests floats only."""
    return NotImplemented if x.is_floating_point() else torch.ones_like(x, dtype=torch.bool)


def _isinf(x: Value, **signs: int) -> Value:
    """onnxscript casts to float32, which would make a large float64 infinite."""
    return op.IsInf(x, **signs) if x.dtype == ir.DataType.DOUBLE else NotImplemented


translation(aten.isinf)(_isinf)
translation(aten.isposinf)(functools.partial(_isinf, detect_negative=0))
translation(aten.isneginf)(functools.partial(_isinf, detect_positive=0))


@decomposition(
    aten.bitwise_left_shift.Tensor,
    aten.bitwise_left_shift.Tensor_Scalar,
    aten.__lshift__.Tensor,
    aten.__lshift__.Scalar,
)
def shift_left(first: Tensor, second: Any) -> Tensor:
    """A product, which needs none of the unsigned types that ONNX shifts."""
    if isinstance(second, int) and 0 <= second < torch.iinfo(first.dtype).bits - 1:
        return first * (1 << second)
    a, b = promoted(first, second)
    is_in_range = (b >= 0) & (b < torch.iinfo(a.dtype).bits)
    return torch.where(is_in_range, a.long() * 2 ** b.long(), 0).to(a.dtype)


@decomposition(
    aten.bitwise_right_shift.Tensor,
    aten.bitwise_right_shift.Tensor_Scalar,
    aten.__rshift__.Tensor,
    aten.__rshift__.Scalar,
)
def shift_right(first: Tensor, second: Any) -> Tensor:
    """A floored quotient, which needs none of the unsigned types that ONNX shifts."""
    if isinstance(second, int) and 0 <= second < torch.iinfo(first.dtype).bits - 1:
        return (first.long() // (1 << second)).to(first.dtype)
    a, b = promoted(first, second)
    is_in_range = (b >= 0) & (b < 63)
    quotient = a.long() // 2 ** torch.where(is_in_range, b.long(), 0)
    return torch.where(is_in_range, quotient, -(a < 0).long()).to(a.dtype)
