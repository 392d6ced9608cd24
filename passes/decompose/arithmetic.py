"""Arithmetic with more operands or options than frameworks' has."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import attribute, dtype, is_float, kind, rank, reduced_axes, required
from irconv.core.ops import limits
from irconv.passes.decompose import computed_axes, idioms
from irconv.passes.decompose.registry import decomposition, remedy


@decomposition("Gemm")
def gemm(
    b: Builder,
    node: ir.Node,
    left: ir.Value,
    right: ir.Value,
    offset: ir.Value | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> ir.Value:
    def scaled(x: ir.Value, factor: float) -> ir.Value:
        exact = is_float(x) or factor.is_integer()
        return b.Mul(x, factor) if exact else b.cast(b.Mul(b.cast(x, np.float64), factor), x)

    left = idioms.move_axis(b, left, -1, -2) if transA and rank(left) > 1 else left
    right = b.Transpose(right) if transB else right
    y = scaled(b.MatMul(left, right), alpha)
    return y if offset is None or beta == 0 else b.Add(y, scaled(offset, beta))


@decomposition("Max", "Mean", "Min", "Sum")
def variadic(b: Builder, node: ir.Node, *inputs: ir.Value) -> ir.Value | None:
    pairwise = kind(node) if kind(node) in ("Max", "Min") else "Add"
    if pairwise == kind(node) and len(inputs) == 2:
        return None
    total = functools.reduce(functools.partial(b.op, pairwise), inputs)
    return b.Div(total, len(inputs)) if kind(node) == "Mean" else total


@decomposition("IsInf")
def is_infinite(
    b: Builder, node: ir.Node, x: ir.Value, *, detect_negative: int, detect_positive: int
) -> ir.Value:
    signs = [-np.inf] * detect_negative + [np.inf] * detect_positive or [np.nan]
    return functools.reduce(b.Or, [b.Equal(x, infinity) for infinity in signs])


@remedy(limits.EMPTY)
def empty_extreme(b: Builder, node: ir.Node) -> ir.Value:
    """The largest of no numbers is the lowest that there is."""
    x, reduced = required(node), reduced_axes(node) or []
    kept = (
        range(rank(x)) if attribute(node, "keepdims", 1) else sorted({*range(rank(x))} - {*reduced})
    )
    shape = b.vector(*(1 if axis in reduced else b.size(x, axis) for axis in kept))
    return b.ConstantOfShape(shape, value=np.array([computed_axes.neutral(node)], dtype(x)))
