"""Arithmetic operators that frameworks lack, or have with fewer operands or options."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import dims, is_float, kind, rank, required
from irconv.core.ops.support import limit
from irconv.passes.decompose import common
from irconv.passes.decompose.registry import decomposition

MOST_ROWS = 4  # of a determinant; the number of its minors doubles with each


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

    left = common.move_axis(b, left, -1, -2) if transA and rank(left) > 1 else left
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
    wanted = (-np.inf, detect_negative), (np.inf, detect_positive)
    signs = [infinity for infinity, is_on in wanted if is_on] or [np.nan]
    return functools.reduce(b.Or, [b.Equal(x, infinity) for infinity in signs])


@decomposition("Log1p")
def log1p(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    """Take the logarithm of the rounded sum, and correct it for the rounding error."""
    wide = common.upcast_half(b, x)
    total = b.Add(wide, 1)
    is_plain = b.Or(b.Equal(total, 1), b.Equal(total, np.inf))
    scaled = b.Mul(b.Log(total), b.Div(wide, b.Where(is_plain, 1, b.Sub(total, 1))))
    return b.cast(b.Where(is_plain, wide, scaled), x)


@decomposition("Expm1")
def expm1(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    """exp(x) - 1 = tanh(x / 2) * (exp(x) + 1), in which nothing cancels."""
    wide = common.upcast_half(b, x)
    return b.cast(b.Mul(b.Tanh(b.Mul(wide, 0.5)), b.Add(b.Exp(wide), 1)), x)


@limit(f"matrices of a free size, or of more than {MOST_ROWS} rows")
def LARGE_MATRICES(node: ir.Node) -> bool:
    return dims(required(node))[-1] not in range(1, MOST_ROWS + 1)


@decomposition("Det", unless=[LARGE_MATRICES])
def determinant(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    """Expand along the rows. Each minor is computed once."""
    size, wide = dims(x)[-1], common.upcast_half(b, x)
    assert isinstance(size, int)
    rows = [b.Gather(wide, row, axis=-2) for row in range(size)]

    @functools.cache
    def minor(columns: tuple[int, ...]) -> ir.Value:
        entries = [b.Gather(rows[-len(columns)], column, axis=-1) for column in columns]
        if not columns[1:]:
            return entries[0]
        terms = [b.Mul(y, minor(columns[:i] + columns[i + 1 :])) for i, y in enumerate(entries)]
        return b.Sub(functools.reduce(b.Add, terms[::2]), functools.reduce(b.Add, terms[1::2]))

    return b.cast(minor(tuple(range(size))), x)
