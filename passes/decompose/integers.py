"""Exact forms of integer operators that a target would compute in floats."""

from __future__ import annotations

import functools
import string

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


@decomposition("Einsum")
def einsum(b: Builder, node: ir.Node, *operands: ir.Value, equation: str) -> ir.Value | None:
    """Broadcast all operands to one axis for each label, multiply them, and sum."""
    if is_float(operands[0]):
        return None
    terms, result = _labels(equation, [rank(x) for x in operands])
    order = list(dict.fromkeys(result + "".join(terms)))
    factors = [_aligned(b, x, term, order) for x, term in zip(operands, terms, strict=True)]
    product, summed = functools.reduce(b.Mul, factors), list(range(len(result), len(order)))
    return b.ReduceSum(product, summed, keepdims=0) if summed else product


def _labels(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """One character for each axis of each operand and of the result."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    counts = [n - len(term.replace("...", "")) for term, n in zip(terms, ranks, strict=True)]
    batch = (string.digits + string.punctuation.replace(".", ""))[: max(counts)]
    if not arrow:
        result = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    spelled = [
        t.replace("...", batch[len(batch) - n :]) for t, n in zip(terms, counts, strict=True)
    ]
    return spelled, result.replace("...", batch)


def _aligned(b: Builder, x: ir.Value, labels: str, order: list[str]) -> ir.Value:
    for axis in reversed(range(len(labels))):
        if (first := labels.index(labels[axis])) != axis:  # a repeated label takes the diagonal
            diagonal = b.Equal(common.positions(b, x, first), common.positions(b, x, axis))
            x = b.ReduceSum(b.Where(diagonal, x, 0), [axis], keepdims=0)
            labels = labels[:axis] + labels[axis + 1 :]
    x = b.transpose(x, [labels.index(label) for label in order if label in labels])
    absent = [axis for axis, label in enumerate(order) if label not in labels]
    return b.Unsqueeze(x, absent) if absent else x
