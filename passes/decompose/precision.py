"""Elementwise operators that are about how numbers are represented."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.builder import Builder
from irconv.core.graph import attributes, dtype, is_float, required
from irconv.core.ops import limits
from irconv.core.ops.support import limit
from irconv.passes.decompose import idioms
from irconv.passes.decompose.registry import decomposition


@decomposition("Log1p")
def log1p(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    """The logarithm of the rounded sum, scaled by what the rounding took."""
    wide = idioms.at_least_single(b, x)
    total = b.Add(wide, 1)
    is_plain = b.Or(b.Equal(total, 1), b.Equal(total, np.inf))
    scaled = b.Mul(b.Log(total), b.Div(wide, b.Where(is_plain, 1, b.Sub(total, 1))))
    return b.cast(b.Where(is_plain, wide, scaled), x)


@decomposition("Expm1")
def expm1(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    """exp(x) - 1 = tanh(x / 2) * (exp(x) + 1), in which nothing cancels."""
    wide = idioms.at_least_single(b, x)
    return b.cast(b.Mul(b.Tanh(b.Mul(wide, 0.5)), b.Add(b.Exp(wide), 1)), x)


@decomposition("CastLike", reads=["round_mode", "saturate"], needs_ranks=False)
def cast_like(b: Builder, node: ir.Node, x: ir.Value, like: ir.Value) -> ir.Value | None:
    return None if like.dtype is None else b.Cast(x, to=like.dtype, **attributes(node))


@limit("floats as its input, since no arithmetic can read the bits of a NaN")
def BITS_OF_FLOATS(node: ir.Node) -> bool:
    return is_float(required(node)) and required(node).dtype != node.outputs[0].dtype


@limit("a dtype that targets lack")
def RARE_DTYPES(node: ir.Node) -> bool:
    ends = required(node), node.outputs[0]
    return any(dtype(value).name not in limits.PRIMITIVE_DTYPES for value in ends)


@decomposition("BitCast", unless=[BITS_OF_FLOATS, RARE_DTYPES], reads=["to"])
def bit_cast(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    target = dtype(node.outputs[0])
    if not dtypes.is_float(target) or is_float(x):
        return b.cast(x, target)  # integers wrap around
    return b.cast(float_of_bits(b, b.cast(x, np.int64), target), target)


def float_of_bits(b: Builder, bits: ir.Value, element: np.dtype) -> ir.Value:
    """The float64 value of the IEEE number whose bits are these signed int64."""
    layout = dtypes.finfo(element)
    unit, top = 2**layout.nmant, 2**layout.nexp - 1
    fraction = b.BitwiseAnd(bits, unit - 1)
    exponent = b.Div(b.BitwiseAnd(bits, top * unit), unit)
    digits = b.cast(b.Where(b.Equal(exponent, 0), fraction, b.Add(fraction, unit)), np.float64)
    power = b.cast(b.Sub(b.Max(exponent, 1), top // 2), np.float64)
    finite = b.Mul(b.Div(digits, unit), b.Pow(b.constant(2, power), power))
    special = b.Where(b.Equal(fraction, 0), b.constant(np.inf, power), np.nan)
    magnitude = b.Where(b.Equal(exponent, top), special, finite)
    return b.Where(b.Less(bits, 0), b.Neg(magnitude), magnitude)
