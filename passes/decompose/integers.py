"""Exact forms of integer operators that a target would compute in floats."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.builder import Builder
from irconv.core.graph import dtype, is_float, rank, reduced_axes, required
from irconv.core.ops import limits
from irconv.passes.decompose import common
from irconv.passes.decompose.registry import decomposition, remedy


@decomposition("ReduceMean", reads=["keepdims", "noop_with_empty_axes"])
def mean(b: Builder, node: ir.Node, x: ir.Value, axes: ir.Value | None = None) -> ir.Value | None:
    if is_float(x) or (chosen := reduced_axes(node)) is None:
        return None
    if not chosen:
        return x
    total = b.ReduceSum(b.cast(x, np.int64), chosen, keepdims=int(rank(node.outputs[0]) == rank(x)))
    count = b.Max(common.as_scalar(b, common.volume(b, x, chosen)), 1)
    return b.cast(b.Div(total, count), x)


@remedy(limits.NEGATIVE_POWERS)
def negative_power(b: Builder, node: ir.Node) -> ir.Value:
    """A negative power rounds towards zero, so it is 0 unless the base is 1 or -1."""
    x, exponent = required(node), required(node, 1)
    vanishes = b.And(b.Less(exponent, 0), b.Greater(b.Abs(x), 1))
    return b.Where(vanishes, 0, b.Pow(x, b.Abs(exponent)))


@decomposition("Mod")
def remainder(
    b: Builder, node: ir.Node, x: ir.Value, by: ir.Value, *, fmod: int
) -> ir.Value | None:
    if not dtypes.is_signed(dtype(x)):
        return None
    rest = b.Sub(x, b.Mul(b.Div(x, by), by))  # which has the sign of `x`
    if fmod:
        return rest
    signs = [b.Max(b.Min(value, 1), -1) for value in (rest, by)]
    return b.Sub(rest, b.Mul(b.Min(b.Mul(*signs), 0), by))


@remedy(limits.WIDE_FILL)
def pad_with_zeros(b: Builder, node: ir.Node) -> ir.Value:
    """Subtract the fill, pad with zeros and add it back. An overflow cancels."""
    fill = common.as_scalar(b, required(node, 2))
    padded = b.like(node, b.Sub(node.inputs[0], fill), node.inputs[1], None, *node.inputs[3:])
    return b.Add(padded, fill)


@decomposition("MatMul")
def matmul(b: Builder, node: ir.Node, left: ir.Value, right: ir.Value) -> ir.Value | None:
    if is_float(left):
        return None
    if rank(right) == 1:
        return b.ReduceSum(b.Mul(left, right), [-1], keepdims=0)
    if rank(left) > 1:
        right = b.Unsqueeze(right, [-3])
    return b.ReduceSum(b.Mul(b.Unsqueeze(left, [-1]), right), [-2], keepdims=0)
